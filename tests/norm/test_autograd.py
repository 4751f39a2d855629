"""What the norm promises as an autograd function."""

import itertools

import pytest
import torch

import gpusim
from pytriton_ops import add_rms_norm, rms_norm
from tests.norm.inputs import (
    FORWARD,
    MANY_ROWS,
    ONE_LAUNCH,
    TWO_LAUNCHES,
    Worked,
    assert_equals,
    margin_leaving,
    random_inputs,
    run,
)
from tests.support.accuracy import assert_accurate, assert_same_bits, reference
from tests.support.device import no_synchronisation, record


def test_a_gradient_shared_with_the_residual_path_is_not_overwritten(any_backend):
    x, weight, dy = Worked.inputs()
    (x + rms_norm(x, weight, Worked.eps, backend=any_backend)).backward(dy)
    assert_equals(x.grad, Worked.dx, plus=1)
    assert_same_bits(dy, torch.ones(2, 4))


@pytest.mark.parametrize("rows", [5, MANY_ROWS])
def test_inputs_are_unchanged_and_results_are_no_views(any_backend, rows):
    inputs = random_inputs(rows, 128)
    result = run(*inputs, any_backend)
    for tensor, fresh in zip(inputs, random_inputs(rows, 128), strict=True):
        assert_same_bits(tensor, fresh)
    assert [tensor._base for tensor in result[:3]] == [None] * 3
    result.y.mul_(2)  # autograd refuses this on a view made by a custom function


@pytest.mark.parametrize("rows", [5, MANY_ROWS])
@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=2)), ids=str)
def test_only_required_gradients_are_computed(any_backend, rows, needs):
    x, weight, dy = random_inputs(rows, 128)
    y = rms_norm(x.requires_grad_(needs[0]), weight.requires_grad_(needs[1]), backend=any_backend)
    assert y.requires_grad == any(needs)
    if any(needs):
        y.backward(dy)
    exact = reference(x, weight, dy)
    for leaf, gradient in ((x, exact.dx), (weight, exact.dweight)):
        if leaf.requires_grad:
            assert_accurate(leaf.grad, gradient)
        else:
            assert leaf.grad is None


@pytest.mark.simulator
@pytest.mark.parametrize("by", ["requires_grad", "naming inputs"])
def test_an_unwanted_gradient_costs_no_work_and_no_memory(backend, by):
    def backward(position):
        inputs = random_inputs(MANY_ROWS, 128)
        for leaf in inputs[:2] if by == "naming inputs" else [inputs[position]]:
            leaf.requires_grad_()
        y = rms_norm(*inputs[:2], backend=backend)
        with gpusim.record() as seen:
            torch.autograd.grad(y, inputs[position], inputs[2])
        return [launch.name for launch in seen.launches], seen.allocated_bytes

    dx_bytes = MANY_ROWS * 128 * 2
    assert backward(0) == (ONE_LAUNCH, dx_bytes)
    kernels, allocated_bytes = backward(1)
    assert kernels == TWO_LAUNCHES
    assert allocated_bytes < dx_bytes / 8


def test_only_x_the_weight_and_rstd_are_saved(any_backend):
    x, weight, _ = Worked.inputs()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        rms_norm(x, weight, backend=any_backend)
    assert [t.data_ptr() for t in saved[:2]] == [x.data_ptr(), weight.data_ptr()]
    assert [(t.shape, t.dtype) for t in saved[2:]] == [((2,), torch.float32)]


def test_a_second_backward_on_a_retained_graph(any_backend):
    x, weight, dy = Worked.inputs()
    y = rms_norm(x, weight, Worked.eps, backend=any_backend)
    y.backward(dy, retain_graph=True)
    y.backward(dy)
    assert_equals(x.grad, Worked.dx, times=2)
    assert_equals(weight.grad, Worked.dweight, times=2)


@pytest.mark.parametrize("position", [0, 1])
def test_a_named_backend_refuses_a_second_derivative(backend, position):
    x, weight, dy = Worked.inputs()
    y = rms_norm(x, weight, Worked.eps, backend=backend)
    gradients = torch.autograd.grad(y, (x, weight), dy, create_graph=True)
    assert_equals(gradients[0], Worked.dx)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (y.sum() + gradients[position].square().sum()).backward()


def test_changing_x_before_backward_is_an_error(any_backend):
    x, weight, dy = Worked.inputs()
    y, passed_on = add_rms_norm(x * 1, None, weight, backend=any_backend)
    passed_on.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(dy)


@pytest.mark.parametrize("rows", [5, MANY_ROWS])
def test_nothing_synchronises(backend, rows):
    x, weight, dy = random_inputs(rows, 128)
    with no_synchronisation():
        rms_norm(x.requires_grad_(), weight.requires_grad_(), backend=backend).backward(dy)
    assert_accurate(x.grad, reference(x, weight, dy).dx)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_a_device_that_is_not_the_current_one(backend):
    result = run(*Worked.inputs("cuda:1"), backend, Worked.eps)
    assert torch.cuda.current_device() == 0
    assert {tensor.device.index for tensor in result[:3]} == {1}
    assert_equals(result.y, Worked.y)
    assert_equals(result.dx, Worked.dx)
    assert_equals(result.dweight, Worked.dweight)


@pytest.mark.simulator
def test_every_launch_is_on_the_current_stream(backend):
    inputs, stream = random_inputs(MANY_ROWS, 128), torch.cuda.Stream()
    with torch.cuda.stream(stream), record() as seen:
        run(*inputs, backend)
    assert [launch.stream for launch in seen.launches] == [stream.cuda_stream] * 3


@pytest.mark.simulator
def test_the_margin_leaves_sms_free_and_the_finish_is_a_dependent_launch(backend, change_rules):
    change_rules(dependent_launch_on=())
    inputs = random_inputs(MANY_ROWS, 128)
    for sms in (7, 3):  # the first margin used for a shape must not stick
        with record() as seen:
            run(*inputs, backend, sm_margin=margin_leaving(sms))
        assert seen.kernel_names == FORWARD + TWO_LAUNCHES
        assert seen.launches[1].grid[0] == sms
        assert [launch.dependent for launch in seen.launches] == [False, False, True]

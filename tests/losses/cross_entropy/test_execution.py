"""Both forms eagerly, compiled, replayed from a CUDA graph, transformed, and off the GPU."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import gpusim
from pytriton_ops import cross_entropy, linear_cross_entropy
from pytriton_ops.runtime.backends import BACKENDS
from tests.losses.cross_entropy.reference import (
    OPTIONS,
    assert_linear_right,
    assert_right,
    definition,
    inputs,
    linear_expected,
    linear_inputs,
    linear_step,
    step,
)
from tests.losses.test_execution import assert_all_same
from tests.losses.test_operators import OurCalls
from tests.support.accuracy import assert_accurate, relative_rms_error, wide
from tests.support.device import no_synchronisation
from tests.support.long import long_except
from tests.support.processes import run_in_process


def both_forms(hidden, weight, labels, **options):
    options |= {**OPTIONS, "return_argmax": True}
    losses, argmax = cross_entropy(hidden @ weight.T, labels, **options)
    more_losses, same_argmax = linear_cross_entropy(hidden, weight, labels, **options)
    return losses + more_losses, argmax, same_argmax


def make_inputs(rows=6, seed=0):
    return linear_inputs((rows,), 16, 4104, torch.bfloat16, seed)


def test_nothing_waits_for_the_device(any_backend):
    arguments = make_inputs()
    with no_synchronisation():
        linear_step(*arguments, both_forms, backend=any_backend)


@pytest.mark.simulator
def test_the_order_of_blocks_and_warps_changes_no_bit(backend):
    run = partial(linear_step, *make_inputs(), both_forms, backend=backend)
    expected = run()
    with gpusim.schedule("reverse"):
        assert_all_same(run(), expected)


def replay_on_new_values():
    for backend in "cuda", "triton", "torch":
        arguments, stream = make_inputs(), torch.cuda.Stream()
        run = partial(linear_step, function=both_forms, backend=backend)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run(*arguments)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            results = run(*arguments)
        for tensor, new in zip(arguments, make_inputs(seed=1), strict=True):
            tensor.copy_(new)
        graph.replay()
        assert_all_same(results, run(*arguments))


def test_a_cuda_graph_follows_new_values():
    run_in_process(replay_on_new_values, caching_allocator=True)


def test_one_compiled_graph_serves_every_length(any_backend):
    torch.compiler.reset()
    compiled = torch.compile(both_forms, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in (6, "default"), (11, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            actual = linear_step(*make_inputs(rows), compiled, backend=any_backend)
        assert_all_same(actual, linear_step(*make_inputs(rows), both_forms, backend=any_backend))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("any_backend", long_except(BACKENDS, "cuda"))
def test_a_coefficient_that_changes_costs_one_more_graph(any_backend, name):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(cross_entropy, fullgraph=True, backend=counter)
    arguments = inputs(4, 40)
    for value in [0.05 * i for i in range(1, 12)] + [0.0]:
        found = step(*arguments, compiled, backend=any_backend, **{name: value})
        assert_right(found, *arguments, **{name: value})
    assert counter.frame_count == 2


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("any_backend", long_except(BACKENDS, "cuda"))
def test_a_coefficient_that_changes_to_a_bad_value_gives_nan(any_backend, name):
    torch.compiler.reset()
    compiled = torch.compile(cross_entropy, fullgraph=True, backend="aot_eager")
    arguments = inputs(4, 40)
    for value in (0.1, 0.2):
        step(*arguments, compiled, backend=any_backend, **{name: value})
    for value in (1.5, -0.1) if name == "label_smoothing" else (torch.inf, -torch.inf):
        losses, grad = step(*arguments, compiled, backend=any_backend, **{name: value})
        assert losses.isnan().tolist() == grad.isnan().all(1).tolist() == [True, False, True, True]


def test_a_compiled_backward_adds_to_the_buffer():
    torch.compiler.reset()
    hidden, weight, labels, loss_grad = arguments = make_inputs()
    into = torch.zeros(weight.shape, device="cuda")
    compiled = torch.compile(linear_cross_entropy, fullgraph=True)
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    both = [compiled(*leaves, labels, weight_grad_into=into) for _ in range(2)]
    for losses in both:
        losses.backward(loss_grad)
    compiled(*leaves, labels, weight_grad_into=into).backward(loss_grad, inputs=[hidden])
    assert_accurate(into / 2, linear_expected(*arguments)[2])


def test_opcheck(any_backend):
    hidden, weight, *rest = linear_inputs((2, 3), 8, 40)
    into = torch.zeros_like(weight)
    with OurCalls() as seen:
        linear_step(hidden, weight, *rest, both_forms, backend=any_backend)
        linear_step(hidden, weight, *rest, weight_grad_into=into, backend=any_backend)
    calls = dict(seen.calls)
    assert len(calls) == 5
    for operator, arguments in calls.items():
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_the_cpu_and_meta_tensors():
    arguments = [each.cpu() for each in make_inputs()]
    assert_linear_right(linear_step(*arguments, **OPTIONS), *arguments, **OPTIONS)
    found = linear_step(*(each.to("meta") for each in arguments), both_forms)
    assert [each.shape for each in found] == [(6,), (6,), (6,), (6, 16), (4104, 16)]


@pytest.mark.parametrize("form", ["logits", "linear"])
def test_first_and_second_derivatives_in_float64(form):
    hidden, weight, labels, _ = (each.cpu() for each in linear_inputs((4,), 3, 7, torch.float64))

    def losses(hidden, weight):
        options = {"labels": labels.clamp(max=5), "vocab_size": 6, **OPTIONS}
        if form == "linear":
            return linear_cross_entropy(hidden, weight, **options)
        return cross_entropy(hidden @ weight.T, **options)

    leaves = hidden.requires_grad_(), weight.requires_grad_()
    assert torch.autograd.gradcheck(losses, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(losses, leaves)


@pytest.mark.filterwarnings("ignore:pytriton_ops uses its 'torch' backend")
def test_a_gradient_penalty_after_the_kernels():
    def penalty_grads(function, hidden, weight, labels):
        leaves = hidden.requires_grad_(), weight.requires_grad_()
        (grad,) = torch.autograd.grad(function(*leaves, labels).sum(), hidden, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), leaves)

    hidden, weight, labels, _ = linear_inputs((6,), 16, 2100)
    found = penalty_grads(lambda *given: both_forms(*given)[0], hidden, weight, labels)
    expected = penalty_grads(
        lambda h, w, y: 2 * definition(h @ w.T, y, **OPTIONS),
        *map(wide, (hidden, weight)),
        labels.cpu(),
    )
    assert max(map(relative_rms_error, found, expected)) < 32 * 2.0**-24


def test_gradients_for_each_sample_by_torch_func():
    logits, labels, loss_grad = inputs(3, 4, 40, device="cpu")
    logits[0, 1] = torch.nan  # an ignored row

    def total(logits, labels, loss_grad):
        losses = cross_entropy(logits, labels, **OPTIONS)
        return (losses * loss_grad).sum(), losses

    grad, losses = torch.vmap(torch.func.grad(total, has_aux=True))(logits, labels, loss_grad)
    assert_right([losses, grad], logits.nan_to_num(), labels, loss_grad, **OPTIONS)

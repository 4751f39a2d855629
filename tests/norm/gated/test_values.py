"""Gated and grouped norms against float64, in both backward kernels and in any layout."""

import pytest
import torch

from pytriton_ops import (
    ExactSum,
    add_rms_norm,
    gated_rms_norm,
    rms_norm,
    rms_norm_backward,
    rms_norm_forward,
)
from tests.norm.gated.running import (
    FORMS,
    gated_inputs,
    leaves_of,
    reference,
    run,
    run_and_check,
)
from tests.norm.inputs import FP32, ONE_LAUNCH, TWO_LAUNCHES, laid_out, margin_leaving, normal
from tests.support.accuracy import assert_accurate, assert_same_bits
from tests.support.device import record

each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def assert_about(actual, expected):
    torch.testing.assert_close(actual.cpu(), torch.tensor(expected), atol=6e-5, rtol=0)


@pytest.mark.parametrize(
    ("gate_first", "expected"), [(True, [0.4203, 1.3503]), (False, [0.6203, 1.9930])]
)
def test_a_worked_gate(any_backend, gate_first, expected):
    x, gate = torch.tensor([[3.0, 4.0], [1.0, 2.0]], device="cuda")
    assert_about(
        gated_rms_norm(x, gate, eps=0, gate_first=gate_first, backend=any_backend), expected
    )


def test_two_worked_heads(any_backend):
    x = torch.tensor([[[3.0, 4.0], [6.0, 8.0]]], device="cuda")
    weight = torch.tensor([[1.0, 1.0], [2.0, 2.0]], device="cuda")
    y, rstd = rms_norm_forward(x, weight, 0, group_size=2, backend=any_backend)
    assert_about(y, [[[0.8485, 1.1314], [1.6971, 2.2627]]])
    assert_about(rstd, [[0.2828, 0.1414]])


def test_without_group_size_a_weight_of_two_dimensions_has_one_mean():
    x, weight = torch.tensor([[3.0, 4.0], [6.0, 8.0]]), torch.ones(2, 2)
    assert_about(rms_norm(x, weight, 0), [[0.5367, 0.7155], [1.0733, 1.4311]])


@each_form
def test_both_backward_kernels_read_slices_in_place_and_agree(backend, form):
    """Few blocks go round their rings, and the last tile is ragged."""
    inputs, options = form.inputs(1101), form.options | {"sm_margin": margin_leaving(7)}
    many, again = run_and_check(*inputs, backend, **options), run(*inputs, backend, **options)
    x, gate, weight, dy = inputs
    few = run_and_check(
        x[:9], gate if gate is None else gate[:9], weight, dy[:9], backend, **options
    )
    assert (many.kernels[1:], few.kernels[1:]) == (TWO_LAUNCHES, ONE_LAUNCH)
    assert many.torch_ops == few.torch_ops == []
    for name in ["y", "dx"] + ["dgate"] * (gate is not None):
        assert_same_bits(getattr(few, name), getattr(many, name)[:9])
    assert_same_bits(again.dweight, many.dweight)


@each_form
def test_plain_operators(form):
    run_and_check(*form.inputs(9), "torch", **form.options)


def test_with_fewer_free_sms_than_bands_the_backward_takes_one_launch(backend):
    form = FORMS["gate last"]
    result = run_and_check(*form.inputs(1101), backend, sm_margin=margin_leaving(2), **form.options)
    assert result.kernels[1:] == ONE_LAUNCH


@pytest.mark.parametrize("form", ["gate last", "gate first"])
def test_large_gates_neither_overflow_nor_cancel(any_backend, form):
    x, gate, weight, dy = FORMS[form].inputs(9)
    gate[:, :8] = torch.tensor([-1e4, -200, -60, -17, 0, 17, 60, 1e4])
    result = run(x, gate, weight, dy, any_backend, **FORMS[form].options)
    exact = reference(x, gate, weight, dy, **FORMS[form].options)
    for name in exact:
        assert_accurate(getattr(result, name), exact[name], name)


def test_no_rows(any_backend):
    form = FORMS["gate last"]
    result = run(*form.inputs(0), any_backend, **form.options)
    assert result.y.shape == result.dx.shape == result.dgate.shape == (0, form.width)
    assert not result.dweight.any()


def test_heads_with_gaps_between_them_are_read_in_place(backend):
    """As in a projection that interleaves each head's query, key and value."""
    form = FORMS["no gate"]
    x, _, weight, dy = form.inputs(9)
    expected = run(x, None, weight, dy, backend, **form.options)
    size = form.options["group_size"]
    x, weight, dy = (tensor.unflatten(-1, (-1, size)) for tensor in (x, weight, dy))
    x = laid_out(x, (4 * form.width, 3 * size, 1))
    found = run(x, None, weight, dy, backend, **form.options)
    assert found.torch_ops == []
    for name in ("y", "dx", "dweight"):
        assert_same_bits(getattr(found, name).flatten(-2), getattr(expected, name))


def test_a_gate_whose_rows_have_gaps_is_copied(backend):
    form = FORMS["gate last"]
    x, gate, weight, dy = form.inputs(9)
    run_and_check(x, gate.T.contiguous().T, weight, dy, backend, **form.options)


def test_groups_in_the_fused_add_and_in_the_two_halves(any_backend):
    x, _, weight, dy = gated_inputs(9, 24, dtype=FP32)
    residual, options = normal(9, 24, seed=5), {"group_size": 8, "backend": any_backend}
    exact = reference(x + residual, None, weight, dy, **options)
    y, total = add_rms_norm(x, residual, weight, **options)
    assert_accurate(y, exact["y"])
    rstd = rms_norm_forward(total, weight, group_size=8, backend="torch")[1]
    dx, dweight = rms_norm_backward(dy, total, rstd, weight, **options)
    assert_accurate(dx, exact["dx"])
    assert_accurate(dweight, exact["dweight"])


def test_an_fp32_buffer_gains_the_gradient_in_each_pass(any_backend):
    form = FORMS["gate last"]
    inputs, buffer = form.inputs(9), torch.zeros(form.width, device="cuda")
    x, gate, weight = leaves = leaves_of(*inputs[:3])
    for _ in range(2):
        y = gated_rms_norm(*leaves, weight_grad_into=buffer, backend=any_backend, **form.options)
        y.backward(inputs[3])
    assert weight.grad is None and x.grad.any() and gate.grad.any()
    assert_accurate(buffer / 2, reference(*inputs, **form.options)["dweight"])


@pytest.mark.parametrize("form", ["gate last", "gate first"])
def test_an_exact_sum_is_the_same_for_any_order_and_split(any_backend, form):
    form = FORMS[form]
    x, gate, weight, dy = inputs = form.inputs(70)

    def total_of(*parts):
        total = ExactSum(form.width, device="cuda")
        for rows in parts:
            leaves = leaves_of(x[rows], gate[rows], weight)
            options = form.options | {"weight_grad_into": total, "backend": any_backend}
            gated_rms_norm(*leaves, **options).backward(dy[rows], inputs=leaves[2:])
        return total.value()

    with record() as seen:
        whole = total_of(slice(None))
    assert ("rms_norm_exact_dweight" in seen.kernel_names) == (any_backend != "torch")
    assert_accurate(whole, reference(*inputs, **form.options)["dweight"])
    assert_same_bits(total_of(slice(41, None), slice(3), slice(3, 41)), whole)

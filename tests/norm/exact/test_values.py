"""Every backend gives the correctly rounded sum of the fp32 terms."""

import math

import pytest
import torch

from pytriton_ops import ExactSum, add_rms_norm, rms_norm, rms_norm_backward, rms_norm_forward
from tests.norm.exact.rational import (
    HIDDEN,
    LARGEST,
    SMALLEST,
    assert_correctly_rounded,
    correctly_rounded_sums,
    sum_as_terms,
    terms_of,
    wild,
)
from tests.support.accuracy import assert_accurate, assert_same_bits, reference
from tests.support.device import no_synchronisation, record

INF, NAN = math.inf, math.nan


def inputs(shape, dtype=torch.float32):
    torch.manual_seed(0)
    x, dy = torch.randn(2, *shape).to(dtype).cuda()
    return x.requires_grad_(), torch.randn(shape[-1]).to(dtype).cuda().requires_grad_(), dy


@pytest.mark.parametrize("rows", [3, 65, 1100])
def test_cancelling_and_wildly_scaled_terms(any_backend, rows):
    terms = wild(rows)
    assert_correctly_rounded(sum_as_terms(terms, any_backend).value(), terms)
    assert not torch.equal(terms.sum(0), correctly_rounded_sums(terms)), "a float sum would pass"


def test_sums_worked_out_by_hand(any_backend):
    cases = [
        ([2.0**100, 1, -(2.0**100)], 1),
        ([2.0**24, 1, 0], 2.0**24),  # a tie goes to the even neighbour
        ([2.0**24, 1, SMALLEST], 2.0**24 + 2),  # and the smallest float breaks it
        ([SMALLEST, SMALLEST, SMALLEST], 3 * SMALLEST),
        ([2.0**-126, -SMALLEST, 0], 2.0**-126 - SMALLEST),
        ([LARGEST, LARGEST, -LARGEST], LARGEST),  # only the result can overflow
        ([LARGEST, 2.0**103, 0], INF),
        ([-LARGEST, -(2.0**103), SMALLEST], -LARGEST),
        ([1, -1, -0.0], 0),
        ([INF, 1, -LARGEST], INF),
        ([-INF, -INF, LARGEST], -INF),
        ([INF, 1, -INF], NAN),
        ([1, NAN, 1], NAN),
        ([INF, -NAN, 1], NAN),
    ]
    cases = (cases * HIDDEN)[:HIDDEN]
    terms = torch.tensor([column for column, _ in cases]).T.contiguous()
    expected = torch.tensor([total for _, total in cases])
    in_parts = ExactSum(HIDDEN, device="cuda")
    for row in terms.split(1):
        sum_as_terms(row, any_backend, in_parts)
    for total in (sum_as_terms(terms, any_backend), in_parts):
        torch.testing.assert_close(total.value().cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("hidden", "dtype", "is_rounded"),
    [(HIDDEN, torch.float32, False), (HIDDEN, torch.bfloat16, False), (3, torch.float16, True)],
)
def test_backward_adds_dy_times_xhat(any_backend, hidden, dtype, is_rounded):
    x, weight, dy = inputs((5, 30, hidden), dtype)
    options = {"backend": any_backend, "rounding": "before_weight" if is_rounded else "once"}
    _, rstd = rms_norm_forward(x, weight, **options)
    total = ExactSum(hidden, device="cuda")
    dx, dweight = rms_norm_backward(dy, x, rstd, weight, weight_grad_into=total, **options)
    assert dweight is None
    assert_accurate(dx, reference(x, weight, dy).dx)
    assert_correctly_rounded(total.value(), terms_of(dy, x, rstd, is_rounded))


def test_autograd_runs_two_kernels_and_leaves_weight_grad_alone(backend):
    x, weight, dy = inputs((150, HIDDEN))
    total = ExactSum(HIDDEN, device="cuda")
    y = rms_norm(x, weight, weight_grad_into=total, backend=backend)
    with record() as activity:
        y.backward(dy)
    assert activity.kernel_names == ["rms_norm_backward_split", "rms_norm_exact_dweight"]
    assert not activity.torch_ops
    assert weight.grad is None
    exact = reference(x, weight, dy)
    assert_accurate(y, exact.y)
    assert_accurate(x.grad, exact.dx)
    assert_accurate(total.value(), exact.dweight)


def test_only_what_is_wanted_is_computed(backend):
    x, weight, dy = inputs((150, HIDDEN))
    total = ExactSum(HIDDEN, device="cuda")
    y = rms_norm(x, weight, weight_grad_into=total, backend=backend)

    # A zero-bubble pipeline asks for the two gradients in separate passes.
    torch.autograd.grad(y, x, dy, retain_graph=True)
    assert not total.value().any()
    with record() as activity:
        torch.autograd.grad(y, weight, dy)
    assert activity.kernel_names == ["rms_norm_exact_dweight"]
    assert_accurate(total.value(), reference(x, weight, dy).dweight)


def test_fused_add_gives_the_sum_of_the_plain_norm(any_backend):
    x, weight, dy = inputs((150, HIDDEN))
    residual, dsum = torch.randn_like(x), torch.randn_like(x)
    fused, plain = ExactSum(HIDDEN, device="cuda"), ExactSum(HIDDEN, device="cuda")
    results = add_rms_norm(x, residual, weight, weight_grad_into=fused, backend=any_backend)
    torch.autograd.backward(results, [dy, dsum])
    assert_accurate(x.grad, reference(x + residual, weight, dy, add=dsum).dx)
    rms_norm(x + residual, weight, weight_grad_into=plain, backend=any_backend).backward(dy)
    assert plain.value().all()
    assert_same_bits(fused.value(), plain.value())


def test_a_weight_of_several_dimensions(any_backend):
    x, weight, dy = inputs((150, HIDDEN))
    x, dy = x.view(-1, 8, 9), dy.view(-1, 8, 9)
    weight = weight.view(8, 9)
    total = ExactSum(weight.shape, device="cuda")
    rms_norm(x, weight, weight_grad_into=total, backend=any_backend).backward(dy)
    assert_accurate(total.value(), reference(x, weight, dy).dweight)


@pytest.mark.parametrize("shape", [(0, HIDDEN), (2, 0, HIDDEN)])
def test_zero_rows_add_nothing(any_backend, shape):
    terms = wild(3)
    total = sum_as_terms(terms, any_backend)
    x, weight, dy = inputs(shape)
    rms_norm(x, weight, weight_grad_into=total, backend=any_backend).backward(dy)
    assert x.grad.shape == shape
    assert_correctly_rounded(total.value(), terms)


def test_reading_changes_nothing_and_a_reset_clears_even_nan(any_backend):
    total = sum_as_terms(torch.full((3, HIDDEN), NAN), any_backend)
    total.reset()
    assert_same_bits(total.value(), torch.zeros(HIDDEN))
    terms = wild(65)
    for part in terms.split(40):
        sum_as_terms(part, any_backend, total).value()
    assert_correctly_rounded(total.value(), terms)


def test_the_host_never_waits(any_backend):
    x, weight, dy = inputs((150, HIDDEN))
    with no_synchronisation():
        total = ExactSum(HIDDEN, device="cuda")
        rms_norm(x, weight, weight_grad_into=total, backend=any_backend).backward(dy)
        value = total.value()
        total.reset()
    assert_accurate(value, reference(x, weight, dy).dweight)


@pytest.mark.parametrize(
    ("hidden", "error"),
    [(0, ValueError), ((), ValueError), ((4, -1), ValueError), (4.0, TypeError), ("4", TypeError)],
)
def test_a_bad_size_is_refused(hidden, error):
    with pytest.raises(error, match=r"hidden is .*; expected"):
        ExactSum(hidden)


@pytest.mark.parametrize(
    ("hidden", "device", "dtype", "message"),
    [
        (8, "cuda", torch.float32, r"shape \(8,\); expected the weight's, \(4,\)"),
        (4, "cpu", torch.float32, "is on cpu; expected the weight's cuda:0"),
        (4, "cuda", torch.float64, "weight has dtype torch.float64"),
    ],
)
def test_a_sum_that_does_not_fit_the_weight_is_refused(hidden, device, dtype, message):
    x, weight, _ = inputs((2, 4), dtype)
    total = ExactSum(hidden, device=device)
    with record() as activity, pytest.raises((TypeError, ValueError), match=message):
        rms_norm(x, weight, weight_grad_into=total)
    assert not activity.launches

"""The same rows give the same bits, through the forward and the backward."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytriton_ops import ExactSum, rms_norm
from tests.norm.exact.rational import HIDDEN, wild
from tests.support.accuracy import assert_accurate, assert_same_bits, reference
from tests.support.processes import run_in_process


def rows_of(count, hidden=HIDDEN, dtype=torch.bfloat16):
    torch.manual_seed(0)
    x, dy = torch.randn(count, hidden), wild(count, hidden, lowest=-20, highest=20)
    return x.to(dtype).cuda(), dy.to(dtype).cuda()


def gradient(parts, backend, *, exact=True, **options):
    """Of the weight, over several (x, dy)."""
    hidden, dtype = parts[0][0].shape[-1], parts[0][0].dtype
    weight = torch.ones(hidden, dtype=dtype, device="cuda", requires_grad=True)
    into = ExactSum(hidden, device="cuda") if exact else torch.zeros(hidden, device="cuda")
    for x, dy in parts:
        rms_norm(x, weight, weight_grad_into=into, backend=backend, **options).backward(dy)
    return into.value() if exact else into


@settings(max_examples=8)
@given(seed=st.integers(0, 2**31), cuts=st.lists(st.integers(0, 200), max_size=7))
def test_any_order_and_any_split(any_backend, seed, cuts):
    x, dy = rows_of(200)
    order = torch.randperm(200, generator=torch.Generator().manual_seed(seed))
    parts = [(x[rows], dy[rows]) for rows in order.cuda().tensor_split(sorted(cuts))]
    whole = gradient([(x, dy)], any_backend)
    assert_accurate(whole, reference(x, torch.ones(HIDDEN), dy).dweight)
    assert_same_bits(gradient(parts, any_backend), whole)


def test_the_usual_fp32_sum_does_change_with_the_split():
    x, dy = rows_of(200)
    parts = list(zip(x.chunk(8), dy.chunk(8), strict=True))
    whole, split = (gradient(each, "cuda", exact=False) for each in ([(x, dy)], parts))
    assert (whole != split).float().mean() > 0.25


def scattered(tensor):
    """The same rows in three levels, off alignment, and with NaN all around them."""
    shape = (-1, 2, 4, tensor.shape[1])
    padded = torch.nn.functional.pad(tensor.view(shape), (1, 2, 0, 1, 0, 1), value=torch.nan)
    return padded[:, :2, :4, 1:-2]


@pytest.mark.parametrize(("hidden", "dtype"), [(HIDDEN, torch.bfloat16), (1024, torch.float32)])
def test_strides_and_alignment(any_backend, hidden, dtype):
    x, dy = rows_of(64, hidden, dtype)
    dense = gradient([(x, dy)], any_backend)
    assert_accurate(dense, reference(x, torch.ones(hidden), dy).dweight)
    assert_same_bits(gradient([(scattered(x), scattered(dy))], any_backend), dense)


def test_the_torch_backend_on_rows_so_wide_that_torch_splits_their_sum():
    x, dy = rows_of(4, 70_001, torch.float32)
    one_by_one = list(zip(x.split(1), dy.split(1), strict=True))
    assert_same_bits(gradient(one_by_one, "torch"), gradient([(x, dy)], "torch"))


def gradient_of_many_rows(backend):
    return gradient([rows_of(2100)], backend)


@pytest.mark.simulator
def test_any_sm_count(backend):
    on_three = run_in_process(gradient_of_many_rows, backend, sm_count=3)
    assert_same_bits(on_three, gradient_of_many_rows(backend))

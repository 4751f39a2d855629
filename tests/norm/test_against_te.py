"""Our kernels beside those in Transformer Engine's own library, both measured against float64."""

import pytest
import torch

from peers import te_library
from pytriton_ops import rms_norm_backward, rms_norm_forward
from tests.norm.inputs import BF16, DTYPES, FP16, FP32, MANY_ROWS, normal, random_inputs
from tests.support.accuracy import reference, relative_rms_error, wide
from tests.support.device import SIMULATED, record
from tests.support.long import long_except

if reason := te_library.unavailable_reason():
    pytest.skip(reason, allow_module_level=True)

FP32_ROUNDING = 2.0**-24
TE_RTOL, TE_ATOL = {FP32: 1.3e-6, FP16: 1e-3, BF16: 1.6e-2}, 1e-5  # from its test_rmsnorm
KINDS = [(dtype, zero_centered) for dtype in DTYPES for zero_centered in (False, True)]
SIZES = [(MANY_ROWS, 512, "tuned"), (16, 4096, "tuned"), (8, 5120, "general")]


def results(forward, backward, x, weight, dy, add, eps, **options):
    with record() as seen:
        y, rstd = forward(x, weight, eps, **options)
        dx, dweight = backward(dy, x, rstd, weight, **options)
        dx_added, dweight_added = backward(dy, x, rstd, weight, add=add, **options)
    return (y, rstd, dx, dweight, dx_added, dweight_added), seen.kernel_names


def exact_results(x, weight, dy, add, eps, **options):
    plain = reference(x, weight, dy, eps, **options)
    added = reference(x, weight, dy, eps, add=add, **options)
    return [exact.value for exact in (*plain, added.dx, added.dweight)]


def ours(backend, *inputs, **options):
    values, kernels = results(
        rms_norm_forward, rms_norm_backward, *inputs, backend=backend, **options
    )
    assert len(kernels) in (3, 5)
    return values


@pytest.mark.parametrize(
    ("dtype", "zero_centered"), long_except(KINDS, (BF16, False), (FP32, True))
)
@pytest.mark.parametrize(
    ("rows", "hidden", "path"), [(64, 1024, "tuned"), (MANY_ROWS + 1, 229, "general")]
)
def test_error_is_no_larger_than_tes(rows, hidden, path, dtype, zero_centered):
    check_against_te(rows, hidden, path, dtype, zero_centered)


@pytest.mark.parametrize(("rows", "hidden", "path"), long_except(SIZES, SIZES[1]))
def test_error_at_other_sizes(rows, hidden, path):
    check_against_te(rows, hidden, path, BF16, False)


def check_against_te(rows, hidden, path, dtype, zero_centered):
    add = normal(rows, hidden, dtype=dtype, seed=3)
    inputs = *random_inputs(rows, hidden, dtype=dtype), add, 1e-5
    options = {"zero_centered_gamma": zero_centered}
    exact = exact_results(*inputs, **options)
    theirs, kernels = results(
        te_library.rmsnorm_forward, te_library.rmsnorm_backward, *inputs, **options
    )
    if SIMULATED:  # on a real GPU, only our own launches are recorded
        assert len(kernels) == 5 and all(path in name for name in kernels)

    for backend in ("cuda", "triton"):
        for our, their, true in zip(ours(backend, *inputs, **options), theirs, exact, strict=True):
            their_error = relative_rms_error(their, true)
            assert their_error < 4 * torch.finfo(their.dtype).eps  # else the limit means nothing
            assert our.dtype == their.dtype
            assert relative_rms_error(our, true) <= 1.05 * their_error + FP32_ROUNDING


@pytest.mark.parametrize(
    ("dtype", "zero_centered"), long_except(KINDS, (FP16, True), (FP32, False))
)
@pytest.mark.parametrize("shape", [(19,), (6, 16, 19), (64,), (6, 16, 64)])
def test_elements_meet_the_tolerances_of_tes_own_test(backend, shape, dtype, zero_centered):
    generator = torch.Generator().manual_seed(0)
    shapes = shape, shape[-1:], shape, shape
    inputs = *(torch.rand(each, generator=generator).to(dtype).cuda() for each in shapes), 0.3
    options = {"zero_centered_gamma": zero_centered}
    pairs = zip(ours(backend, *inputs, **options), exact_results(*inputs, **options), strict=True)
    for our, true in pairs:
        torch.testing.assert_close(wide(our), true, rtol=TE_RTOL[our.dtype], atol=TE_ATOL)

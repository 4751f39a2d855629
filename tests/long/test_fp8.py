"""The norm with FP8 output over many widths, options and architectures."""

import pytest
import torch

from peers import te_library
from pytriton_ops import quantized_rms_norm
from tests.norm.inputs import BF16, FP16, FP32, laid_out, normal
from tests.norm.quantized.compiled import FP8_ARCHITECTURES, assert_no_spills
from tests.norm.quantized.running import HAS_FP8, SCALINGS, inputs, run_and_check
from tests.norm.quantized.test_against_peers import check_against_tes_kernel
from tests.oracles.fp8_recipes import E5M2
from tests.support.accuracy import assert_same_bits

needs_fp8 = pytest.mark.skipif(not HAS_FP8, reason="needs a GPU with FP8: sm_89 or later")

# Each way in which a team, or a Triton tile, can meet a block: several chunks to a lane, a ragged
# end, several warps, several pieces and several slabs.
SHAPES = [
    (32, 32, BF16),
    (96, 96, FP32),
    (160, 128, FP16),
    (32, 160, FP32),
    (32, 1056, BF16),
    (32, 2880, FP16),
    (32, 7168, BF16),
    (32, 16384, BF16),
    (32, 20000, FP32),
]
UNUSUAL_OPTIONS = {
    "delayed": {},
    "current": {"power_of_two_scales": True},
    "block": {"power_of_two_scales": False},
    "mxfp8": {"swizzled_scales": True},
}


@needs_fp8
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize(("rows", "hidden", "dtype"), SHAPES, ids=str)
def test_widths(backend, scaling, rows, hidden, dtype):
    run_and_check(*inputs(rows, hidden, dtype=dtype), backend, scaling)


@needs_fp8
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("variant", ["residual", "unaligned", "no weight", "columnwise alone"])
def test_variants(backend, scaling, variant):
    shape = (8, 2, 2, 1056) if scaling == "mxfp8" else (15, 3, 3, 1001 + 7 * (variant[0] != "u"))
    x, weight = inputs(*shape)
    options = {"fp8_dtype": E5M2, **UNUSUAL_OPTIONS[scaling]}
    if variant == "residual":
        options |= {"residual": normal(*shape), "zero_centered_gamma": True}
    elif variant == "columnwise alone":
        options |= {"rowwise": False, "rounding": "before_weight"}
    else:
        x = laid_out(x, (20000, 5000, 1111, 1), offset=1)
    run_and_check(x, None if variant == "no weight" else weight, backend, scaling, **options)


@needs_fp8
@pytest.mark.parametrize("scaling", ["current", "block"])
def test_an_output_narrower_than_x_with_no_rowwise_copy(backend, scaling):
    x, weight = inputs(64, 1024, dtype=FP32)
    run_and_check(x, weight, backend, scaling, rowwise=False, out_dtype=BF16)


@needs_fp8
@pytest.mark.parametrize("scaling", ["delayed", "current", "block"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (130, 129), (132, 129)], ids=str)
def test_odd_sizes(backend, scaling, shape):
    run_and_check(*inputs(*shape), backend, scaling)


@needs_fp8
@pytest.mark.parametrize("scaling", ["block", "mxfp8"])
def test_rows_past_two_to_the_31_elements_of_x(backend, scaling, much_memory):
    x, weight = inputs(32, 224)
    storage = torch.empty(31 * 2**27 + 224, dtype=BF16, device="cuda")
    far_apart = storage.as_strided(x.shape, (2**27, 1)).copy_(x)
    options = {"scaling": scaling, "columnwise": True, "backend": backend}
    found, expected = (quantized_rms_norm(each, weight, **options) for each in (far_apart, x))
    for pair in zip(found[:5], expected[:5], strict=True):
        assert_same_bits(*pair)


@needs_fp8
@pytest.mark.parametrize(("hidden", "dtype"), [(1024, FP16), (4096, BF16), (229, FP32)])
@pytest.mark.parametrize("zero_centered", [False, True])
def test_tes_delayed_scaling_kernel(hidden, dtype, zero_centered):
    if reason := te_library.unavailable_reason():
        pytest.skip(reason)
    x, weight = inputs(64, hidden, dtype=dtype)
    check_against_tes_kernel(x, weight, zero_centered_gamma=zero_centered)


SPILL_CASES = {
    "128": (128, BF16, {}),
    "2880": (2880, BF16, {}),
    "2880 fp16": (2880, FP16, {"zero_centered_gamma": True}),
    "14336 fp16, three levels": (14336, FP16, {"gaps": True, "zero_centered_gamma": True}),
    "8192": (8192, BF16, {}),
    "8192 with add, three levels": (8192, BF16, {"add": True, "gaps": True}),
    "16384 with add": (16384, BF16, {"add": True}),
    "8192 fp32 with add": (8192, FP32, {"add": True}),
    "1056 unaligned, three levels": (1056, BF16, {"offset": 1, "gaps": True}),
    "32768 fp32": (32768, FP32, {}),
}


@pytest.mark.parametrize("arch", FP8_ARCHITECTURES)
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("case", SPILL_CASES)
def test_no_spills(backend, arch, scaling, case):
    hidden, dtype, variant = SPILL_CASES[case]
    options = {**UNUSUAL_OPTIONS[scaling], "rounding": "before_weight"} if variant else {}
    assert_no_spills(backend, arch, scaling, hidden, dtype, **variant, **options)

"""What the compilers made of the kernels. `make test-long` compiles many more variants."""

import pytest

from pytriton_ops.runtime.launch import compile_variant
from tests.norm.compiled import assert_waits_before_it_touches_memory, opcodes_of
from tests.norm.inputs import BF16
from tests.norm.quantized.compiled import FP8_ARCHITECTURES, assert_no_spills, steps
from tests.support.long import long_except


@pytest.mark.parametrize(
    ("backend", "arch", "scaling"),
    [("cuda", 89, "current"), ("triton", 100, "mxfp8"), ("cuda", 120, "block")],
)
def test_no_spills_on_other_gpus(backend, arch, scaling):
    """The counted targets cover every recipe on sm_90."""
    assert_no_spills(backend, arch, scaling, 7168, BF16)


@pytest.mark.parametrize("scaling", ["delayed", "block", "mxfp8"])
def test_no_spills_in_cuda_at_a_ragged_width_with_the_fewest_registers(scaling):
    assert_no_spills("cuda", 90, scaling, 2880, BF16, columnwise=False, zero_centered_gamma=True)


@pytest.mark.parametrize("arch", long_except(FP8_ARCHITECTURES, 90))
def test_no_spills_in_cuda_with_a_rounding_on_the_way_and_the_fewest_registers(arch):
    assert_no_spills("cuda", arch, "delayed", 2880, BF16, rounding="before_weight")


def test_no_spills_with_narrow_accesses(backend):
    assert_no_spills(backend, 90, "current", 1001, BF16, offset=1, gaps=True)


@pytest.mark.long
def test_accesses_are_wide_and_the_second_kernel_waits(backend, scaling):
    first, second = (
        compile_variant(step.kernel, 90) for step in steps(backend, 90, scaling, 4096, BF16)
    )
    assert_waits_before_it_touches_memory(second)
    assert "PREEXIT" in opcodes_of(first)
    code = opcodes_of(first) + opcodes_of(second)
    assert not any("16" in each or "U8" in each for each in code if each.startswith("LDG"))
    assert "STG.E.64" in code and "STG.E.U16" not in code
    if scaling in ("block", "mxfp8"):
        assert not any(each.startswith(("MUFU.RCP", "CALL")) for each in code)  # nothing divides


def test_a_lone_kernel_lets_no_other_start_early(backend):
    (step,) = steps(backend, 90, "block", 4096, BF16, columnwise=False)
    assert "PREEXIT" not in opcodes_of(compile_variant(step.kernel, 90))

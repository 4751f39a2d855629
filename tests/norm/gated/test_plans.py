"""The persistent backward's bands of groups, and its machine code. These need no device."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytriton_ops.nn.replace.convention import Gating
from pytriton_ops.runtime.launch import compile_variant
from tests.norm.compiled import DEVICES, resources, steps
from tests.norm.inputs import BF16, FP32
from tests.support.long import long_except


@given(
    groups=st.integers(1, 64),
    size=st.sampled_from([1, 24, 64, 128, 192, 1000, 1024, 4096]),
    gating=st.sampled_from([None, Gating("silu", False), Gating("silu", True)]),
    dtype=st.sampled_from([BF16, FP32]),
    margin=st.integers(0, 20),
    arch=st.sampled_from(list(DEVICES)),
)
def test_partial_sums_are_no_larger_than_a_plain_norms(
    backend, groups, size, gating, dtype, margin, arch
):
    options = {"gating": gating, "group_size": size, "sm_margin": margin}
    *_, persistent, finish = steps(backend, arch, groups * size, dtype, **options)
    assert persistent.kernel.name == "rms_norm_backward"
    assert persistent.kernel.shared_bytes <= DEVICES[arch].shared_bytes
    rows, width = finish.arguments["partials"].value.shape
    band = dict(persistent.kernel.constants)["band_groups"] * size
    assert width == groups * size and rows * width == persistent.grid[0] * band
    assert rows <= persistent.grid[0] <= DEVICES[arch].sm_count - margin


@pytest.mark.parametrize("arch", long_except(DEVICES, 90))
def test_the_heaviest_kernel_does_not_spill(arch):
    """`make test-long` compiles the others, and Triton's."""
    options = {"gating": Gating("silu", True), "rounding": "before_weight"}
    persistent = steps("cuda", arch, 8192, BF16, **options)[2]
    assert resources(compile_variant(persistent.kernel, arch))["STACK"] == 0

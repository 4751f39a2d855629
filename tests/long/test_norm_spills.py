"""No norm kernel spills, over many more variants than `make test` has time for."""

import pytest

from pytriton_ops.norm.problem import Gating
from tests.norm.compiled import DEVICES
from tests.norm.inputs import BF16, FP16, FP32
from tests.norm.test_machine_code import assert_no_spills

VARIANTS = {
    "bf16": (BF16, {}),
    "bf16 with add": (BF16, {"add": True}),
    "fp16 in three levels": (FP16, {"gaps": True, "round_before_weight": True}),
    "fp16 in three levels with add": (
        FP16,
        {"add": True, "gaps": True, "round_before_weight": True},
    ),
    "fp32 with add": (FP32, {"add": True}),
    "bf16 unaligned with add": (BF16, {"add": True, "offset": 1, "gaps": True}),
    "fp32 unaligned with add": (FP32, {"add": True, "offset": 1, "gaps": True}),
}


@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.parametrize("hidden", [128, 1000, 2880, 5120, 6656, 12288, 16383, 16384])
@pytest.mark.parametrize("variant", VARIANTS)
def test_no_spills(backend, arch, hidden, variant):
    assert_no_spills(backend, arch, hidden, *VARIANTS[variant])


GATINGS = {"gate first": Gating("silu", True), "gate last": Gating("silu", False), "no gate": None}


@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.parametrize(("groups", "size"), [(1, 128), (8, 1024), (1, 8192), (2, 16384)])
@pytest.mark.parametrize("gating", GATINGS)
@pytest.mark.parametrize("layout", ["bf16", "fp32 unaligned"])
def test_no_spills_with_gates_and_groups(backend, arch, groups, size, gating, layout):
    dtype, variant = (BF16, {}) if layout == "bf16" else (FP32, {"offset": 1, "gaps": True})
    options = {"gating": GATINGS[gating], "group_size": size, "rounding": "before_weight_and_gate"}
    assert_no_spills(backend, arch, groups * size, dtype, variant | options)

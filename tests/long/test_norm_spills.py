"""No norm kernel spills, over many more variants than `make test` has time for."""

import pytest

from pytriton_ops.nn.replace.convention import Gating
from tests.norm.compiled import DEVICES
from tests.norm.inputs import BF16, FP16, FP32
from tests.norm.test_machine_code import assert_no_spills

VARIANTS = {
    "bf16": (BF16, {}),
    "bf16 with add": (BF16, {"add": True}),
    "fp16 in three levels": (FP16, {"gaps": True, "rounding": "before_weight"}),
    "fp16 in three levels with add": (
        FP16,
        {"add": True, "gaps": True, "rounding": "before_weight"},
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


GATES = {"first": Gating("silu", True), "last": Gating("silu", False), "none": None}


def assert_no_gated_spills(backend, arch, groups, size, gate, dtype=BF16, **layout):
    options = {"gating": GATES[gate], "group_size": size, "rounding": "before_weight_and_gate"}
    assert_no_spills(backend, arch, groups * size, dtype, layout | options)


@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.parametrize(("groups", "size"), [(1, 128), (8, 1024), (1, 8192)])
@pytest.mark.parametrize("gate", ["first", "last"])
def test_no_spills_with_the_models_gates(backend, arch, groups, size, gate):
    assert_no_gated_spills(backend, arch, groups, size, gate)


@pytest.mark.parametrize("arch", [80, 100])
@pytest.mark.parametrize("gate", GATES)
def test_no_spills_with_awkward_groups(backend, arch, gate):
    assert_no_gated_spills(backend, arch, 2, 16384, gate)
    assert_no_gated_spills(backend, arch, 3, 1000, gate, FP32, offset=1, gaps=True)


@pytest.mark.parametrize("arch", DEVICES)
def test_no_spills_with_groups_alone(backend, arch):
    assert_no_gated_spills(backend, arch, 4, 2048, "none")

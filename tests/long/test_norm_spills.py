"""No norm kernel spills, over many more variants than `make test` has time for."""

import pytest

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

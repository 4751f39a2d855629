"""How many bytes of rows the forward keeps in flight on an SM, counted from its machine code."""

import itertools

import pytest

from bench.targets import FORWARD_KIB_IN_FLIGHT
from pytriton_ops.runtime.launch import compile_variant
from tests.norm.compiled import DEVICES, KIB, opcodes_of, resources, steps
from tests.norm.inputs import BF16
from tests.support.long import long_except

# KiB without and with the fused add, counted for Liger 0.8.5 on sm_90 at 32768 rows or more.
LIGER = {
    128: (24, 8),
    2880: (34, 90),
    4096: (48, 128),
    5120: (30, 60),
    7168: (42, 84),
    8192: (48, 96),
}
ROWS = 8192  # of the forward in `steps`


def row_kib_per_block(step, hidden, tensors=1):
    return -(-ROWS // step.grid[0]) * hidden * BF16.itemsize * tensors / KIB


def kib_in_flight(backend, arch, hidden, add):
    step = steps(backend, arch, hidden, BF16, add=add)[0]
    binary, row_kib = compile_variant(step.kernel, arch), row_kib_per_block(step, hidden, 1 + add)

    # A block's rows count only if it asks for all of them before it uses any.
    arithmetic = ("FADD", "FMUL", "FFMA", "HADD", "HFMA2.BF16")
    before_use = itertools.takewhile(
        lambda code: not code.startswith(arithmetic), opcodes_of(binary)
    )
    loads = sum(code.startswith("LDG") and ".128" in code for code in before_use)
    assert loads * 16 * binary.threads >= row_kib * KIB

    # Each quarter of an SM has 16384 registers, which a warp takes in units of 256.
    warps = 4 * (16384 // (-(-resources(binary)["REG"] // 8) * 256))
    return min(32 * warps, DEVICES[arch].threads_per_sm) // binary.threads * row_kib


@pytest.mark.parametrize("arch", long_except([90, 100], 90))
@pytest.mark.parametrize("hidden", [128, 2880, 5120, 5632, 6656, 7168, 8192])
def test_the_cuda_forward_meets_its_target(arch, hidden):
    assert kib_in_flight("cuda", arch, hidden, add=False) >= FORWARD_KIB_IN_FLIGHT


@pytest.mark.parametrize("arch", [90, 100])
def test_its_launch_bounds_meet_the_target_at_every_multiple_of_64(arch):
    """Compiling all 97 widths would take a minute, and the compiler must keep to the bounds."""
    for hidden in range(2048, 8192 + 1, 64):
        step = steps("cuda", arch, hidden, BF16)[0]
        blocks = dict(step.kernel.constants)["blocks_per_sm"]
        assert blocks * step.kernel.threads <= DEVICES[arch].threads_per_sm
        assert blocks * row_kib_per_block(step, hidden) >= FORWARD_KIB_IN_FLIGHT, hidden


@pytest.mark.parametrize("hidden", LIGER)
@pytest.mark.parametrize("add", [False, True])
@pytest.mark.long
def test_no_forward_has_less_in_flight_than_ligers(backend, hidden, add):
    assert kib_in_flight(backend, 90, hidden, add) >= LIGER[hidden][add]

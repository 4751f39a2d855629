"""Launch plans and row addressing, with no device."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytriton_ops.norm.cuda_tiling import Team
from pytriton_ops.norm.layout import RowLayout
from pytriton_ops.norm.problem import Options, Problem
from pytriton_ops.norm.rules import RULES
from tests.norm.compiled import DEVICES, info, steps
from tests.norm.inputs import BF16, FP32


@given(size=st.integers(2, 2**62), row=st.integers(0, 2**63 - 1), near_multiple=st.integers(-1, 1))
def test_division_by_multiplication_is_exact(size, row, near_multiple):
    _, _, multiplier, shift, *_ = RowLayout(1, (size, 1), (1, 0)).shape_argument
    for value in (row, min(max(row - row % size + near_multiple, 0), 2**63 - 1)):
        assert value * (multiplier % 2**64) >> 64 >> shift == value // size


@pytest.mark.parametrize(("hidden", "threads"), [(1, 1), (128, 8), (5120, 320), (7168, 448)])
def test_threads_per_row(hidden, threads):
    assert Team.of(Problem(info((1, hidden), BF16), None, Options()), RULES).threads == threads


@given(
    hidden=st.integers(1, 8192),
    arch=st.sampled_from(list(DEVICES)),
    dtype=st.sampled_from([BF16, FP32]),
    add=st.booleans(),
    offset=st.integers(0, 4),
)
def test_the_ring_fits_every_device(hidden, arch, dtype, add, offset):
    persistent = steps("cuda", arch, hidden, dtype, add=add, offset=offset)[2]
    assert persistent.kernel.shared_bytes + 1024 <= DEVICES[arch].shared_bytes
    assert persistent.kernel.threads <= 512
    assert dict(persistent.kernel.constants)["kStages"] >= 2
    assert persistent.grid[0] <= DEVICES[arch].sm_count

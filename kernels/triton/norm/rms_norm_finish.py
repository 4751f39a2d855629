"""Sums the backward's partial weight gradients, in a fixed order."""

import triton
import triton.language as tl

from ..common.dependent_launch import wait_for_previous_kernel
from .tiles import write_dweight


@triton.jit
def rms_norm_finish(
    partials: tl.tensor,
    dweight: tl.tensor,
    partial_rows: tl.tensor,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACCUMULATES: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, partial_rows.to(tl.int32), ROWS):
        rows = first + tl.arange(0, ROWS)
        exists = (rows < partial_rows)[:, None] & (columns < HIDDEN)[None, :]
        sums += tl.load(partials + rows[:, None] * HIDDEN + columns[None, :], exists, 0.0)
    write_dweight(dweight, tl.sum(sums, 0), columns, HIDDEN, ACCUMULATES)

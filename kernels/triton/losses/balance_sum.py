"""Each block's part of sum(probs[row, column] * counts[column])."""

import triton
import triton.language as tl

from ..common.dependent_launch import launch_dependents
from .balance import row_start, strips


@triton.jit
def balance_sum(
    probs: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    sums: tl.tensor,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    launch_dependents(DEPENDENT_LAUNCH)
    column, first_row, row_step = strips(rows, columns, THREADS, VECTOR)
    column_sums = tl.zeros([THREADS, VECTOR], tl.float32)
    for rows_done in tl.range(0, rows, row_step, loop_unroll_factor=4):
        row = first_row + rows_done
        values = tl.load(probs + row_start(row, columns, VECTOR) + column, row < rows, other=0.0)
        column_sums += values.to(tl.float32)
    count = tl.load(counts + column).to(tl.float32)
    tl.store(sums + tl.program_id(0), tl.sum(column_sums * count))

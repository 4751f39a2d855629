"""Sums the backward's partial weight gradients, in a fixed order."""

import triton
import triton.language as tl

from ..common.dependent_launch import launch_dependents, wait_for_previous_kernel
from .gradients import earlier_dweight, write_dweight


@triton.jit
def rms_norm_finish(
    partials: tl.tensor,
    dweight: tl.tensor,
    partial_rows: tl.tensor,
    config: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * config.columns + tl.arange(0, config.columns)
    wait_for_previous_kernel(config.wait)
    launch_dependents(config.launches_dependents)

    # The buffer is read with the partial sums, so that it costs no second trip to memory.
    earlier = earlier_dweight(dweight, columns, config)
    sums = tl.zeros((config.rows, config.columns), tl.float32)
    for first in range(0, partial_rows.to(tl.int32), config.rows):
        rows = first + tl.arange(0, config.rows)
        exists = (rows < partial_rows)[:, None] & (columns < config.hidden)[None, :]
        sums += tl.load(partials + rows[:, None] * config.hidden + columns[None, :], exists, 0.0)
    write_dweight(dweight, tl.sum(sums, 0), earlier, columns, config)

"""Sums across a block, and loops in which the whole grid strides over one range."""

import triton
import triton.language as tl


@triton.jit
def sum_of(
    values: tl.tensor,
    count: "tl.tensor | int",
    stride: "tl.tensor | int",
    DTYPE: tl.constexpr,
    THREADS: tl.constexpr,
) -> tl.tensor:
    """values[0] + values[stride] + ..., `count` of them, in a fixed order."""
    sums = tl.zeros([THREADS], DTYPE)
    for first in range(0, count, THREADS):
        index = first + tl.arange(0, THREADS)
        sums += tl.load(values + index * stride, index < count, other=0).to(DTYPE)
    return tl.sum(sums)


@triton.jit
def block_start(SIZE: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * SIZE


@triton.jit
def grid_size(SIZE: tl.constexpr) -> tl.tensor:
    return tl.num_programs(0).to(tl.int64) * SIZE

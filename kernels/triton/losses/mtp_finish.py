"""Adds up mtp_sum's parts in a fixed order: each depth's mean, and the loss."""

import triton
import triton.language as tl

from ..common.block import sum_of
from ..common.dependent_launch import wait_for_previous_kernel
from .mtp import divisor_of, factor_with


@triton.jit
def mtp_finish(
    sums: tl.tensor,
    parts: tl.tensor,
    depths: tl.tensor,
    counts: tl.tensor,
    main_count: "tl.tensor | None",
    factor: tl.tensor,
    loss: tl.tensor,
    means: tl.tensor,
    THREADS: tl.constexpr,
    WAIT: tl.constexpr,
) -> None:
    wait_for_previous_kernel(WAIT)
    sum_of_means = 0.0
    for depth in range(depths):
        depth_sum = sum_of(sums + depth * parts, parts, 1, tl.float32, THREADS)
        mean = depth_sum / divisor_of(tl.load(counts + depth))
        tl.store(means + depth, mean)
        sum_of_means += mean
    tl.store(loss, factor_with(main_count, factor) * sum_of_means)

"""Adds up balance_sum's parts in a fixed order, scales, and rounds once."""

import triton
import triton.language as tl

from ..common.block import sum_of
from ..common.dependent_launch import wait_for_previous_kernel
from .balance import balance_scale


@triton.jit
def balance_finish(
    sums: tl.tensor,
    parts: tl.tensor,
    total: "tl.tensor | None",
    factor: tl.tensor,
    loss: tl.tensor,
    THREADS: tl.constexpr,
    WAIT: tl.constexpr,
) -> None:
    wait_for_previous_kernel(WAIT)
    scale = balance_scale(total, factor)
    tl.store(loss, tl.where(scale == 0, 0.0, scale * sum_of(sums, parts, 1, tl.float32, THREADS)))

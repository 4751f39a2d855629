"""The gradient of the per-token losses: one value per depth, times the mask."""

import triton
import triton.language as tl

from ..common.block import block_start, grid_size
from .mtp import divisor_of, factor_with, is_malformed, weighted


@triton.jit
def mtp_backward(
    loss_grad: tl.tensor,
    mask: tl.tensor,
    tokens: tl.tensor,
    counts: tl.tensor,
    main_count: "tl.tensor | None",
    factor: tl.tensor,
    losses_grad: tl.tensor,
    THREADS: tl.constexpr,
) -> None:
    depth = tl.program_id(1)
    count = tl.load(counts + depth)
    grad = tl.load(loss_grad) * factor_with(main_count, factor) / divisor_of(count)
    SIZE: tl.constexpr = 4 * THREADS
    for first in range(block_start(SIZE), tokens, grid_size(SIZE)):
        token = first + tl.arange(0, SIZE)
        weight = tl.load(mask + depth * tokens + token, token < tokens)
        # Malformed boundaries mask everything out, yet a loss scaler should see their NaN.
        value = tl.where(is_malformed(count), grad, weighted(grad, weight))
        tl.store(losses_grad + depth * tokens + token, value, token < tokens)

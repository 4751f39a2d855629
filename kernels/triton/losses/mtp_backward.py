"""The gradient of the per-token losses: one value per depth, or 0 where masked."""

import triton
import triton.language as tl

from ..common.block import block_start, grid_size
from .mtp import divisor_of, factor_with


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
        is_valid = tl.load(mask + depth * tokens + token, token < tokens) != 0
        # Malformed boundaries mask everything out, yet a loss scaler should see their NaN.
        value = tl.where(is_valid | (count < 0), grad, 0.0)
        tl.store(losses_grad + depth * tokens + token, value, token < tokens)

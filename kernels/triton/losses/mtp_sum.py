"""Each block's part of the masked sum of one depth's losses. The grid is [parts, depth]."""

import triton
import triton.language as tl

from ..common.block import block_start, grid_size
from ..common.dependent_launch import launch_dependents
from .mtp import weighted


@triton.jit
def mtp_sum(
    losses: tl.tuple,
    mask: tl.tensor,
    tokens: tl.tensor,
    sums: tl.tensor,
    THREADS: tl.constexpr,
    TENSORS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """`losses` holds one stacked tensor, or one for each depth."""
    launch_dependents(DEPENDENT_LAUNCH)
    depth = tl.program_id(1)
    own = losses[0] + depth * tokens if TENSORS == 1 else losses[0]
    for i in tl.static_range(1, TENSORS):
        own = tl.where(depth == i, losses[i], own)

    SIZE: tl.constexpr = 4 * THREADS
    lane_sums = tl.zeros([SIZE], tl.float32)
    for first in range(block_start(SIZE), tokens, grid_size(SIZE)):
        token = first + tl.arange(0, SIZE)
        loss = tl.load(own + token, token < tokens).to(tl.float32)
        weight = tl.load(mask + depth * tokens + token, token < tokens, other=0)
        lane_sums += weighted(loss, weight)
    tl.store(sums + depth * tl.num_programs(0) + tl.program_id(0), tl.sum(lane_sums))

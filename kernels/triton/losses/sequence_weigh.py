"""The second pass of the per-sequence losses: weighs each token's scores by its sequence's counts.
Summing by token, and not by sequence, is what lets ids come in any order without float atomics."""

import triton
import triton.language as tl

from ..common.block import block_start, grid_size
from ..common.dependent_launch import launch_dependents
from ..common.numbers import at_least_one
from .router_rows import load_logits, scores_of, tile_rows, tile_width, valid_tokens


@triton.jit
def sequence_weigh(
    logits: tl.tensor,
    valid: "tl.tensor | None",
    ids: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    counts: tl.tensor,
    sums: tl.tensor,  # [2, blocks]: weighed scores, squared logsumexp
    THREADS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SCORE: tl.constexpr,
    Z_LOSS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    launch_dependents(DEPENDENT_LAUNCH)
    ROWS: tl.constexpr = tile_rows(EXPERTS, THREADS)
    expert = tl.arange(0, tile_width(EXPERTS))[None, :]
    weighed_sum = tl.zeros([ROWS, 1], tl.float32)
    square_sum = tl.zeros([ROWS, 1], tl.float32)
    for first in range(block_start(ROWS), tokens, grid_size(ROWS)):
        token = first + tl.arange(0, ROWS)
        is_valid = valid_tokens(valid, token, tokens)
        # sequence_count has noted any id that is out of range.
        sequence = tl.load(ids + token, is_valid, other=0).to(tl.int64)[:, None]
        sequence = tl.minimum(tl.maximum(sequence, 0), sequences - 1)
        score, _, _, logsumexp = scores_of(load_logits(logits, token, is_valid, EXPERTS), SCORE)
        count = tl.load(counts + sequence * EXPERTS + expert, expert < EXPERTS, other=0)
        length = at_least_one(tl.load(counts + sequences * EXPERTS + sequence))
        weighed = tl.sum(score * count.to(tl.float32), 1, keep_dims=True)
        weighed_sum += tl.where(is_valid[:, None], weighed / (length * length), 0.0)
        if Z_LOSS:
            square_sum += tl.where(is_valid[:, None], logsumexp * logsumexp, 0.0)

    tl.store(sums + tl.program_id(0), tl.sum(weighed_sum))
    tl.store(sums + tl.num_programs(0) + tl.program_id(0), tl.sum(square_sum))

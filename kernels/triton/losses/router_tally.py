"""The router's forward pass over the logits. Each block writes one part: its tokens' count and
score sum for each expert, how many were valid, and the sum of their squared logsumexp."""

import triton
import triton.language as tl

from ..common.block import block_start, grid_size
from ..common.dependent_launch import launch_dependents
from .router_rows import (
    is_top_expert,
    load_logits,
    repeated,
    scores_of,
    tile_rows,
    tile_width,
    valid_tokens,
)


@triton.jit
def router_tally(
    logits: tl.tensor,
    valid: "tl.tensor | None",
    tokens: tl.tensor,
    topk: tl.tensor,
    counts: tl.tensor,  # [blocks, EXPERTS + 1]; the last column counts tokens
    score_sums: tl.tensor,  # [blocks, EXPERTS]
    square_sums: tl.tensor,  # [blocks]
    ticket: tl.tensor,
    THREADS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SCORE: tl.constexpr,
    Z_LOSS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    launch_dependents(DEPENDENT_LAUNCH)
    ROWS: tl.constexpr = tile_rows(EXPERTS, THREADS)
    WIDTH: tl.constexpr = tile_width(EXPERTS)
    block = tl.program_id(0)
    tl.store(ticket, 0, block == 0)

    count = tl.zeros([ROWS, WIDTH], tl.int32)
    score_sum = tl.zeros([ROWS, WIDTH], tl.float32)
    token_count = tl.zeros([ROWS, 1], tl.int32)
    square_sum = tl.zeros([ROWS, 1], tl.float32)
    for first in range(block_start(ROWS), tokens, grid_size(ROWS)):
        token = first + tl.arange(0, ROWS)
        is_valid = valid_tokens(valid, token, tokens)
        x = load_logits(logits, token, is_valid, EXPERTS)
        is_top = is_top_expert(x, is_valid, topk, logits.dtype.element_ty, EXPERTS)
        count += repeated(is_top.to(tl.int32), valid, token, is_valid)
        token_count += repeated(is_valid[:, None].to(tl.int32), valid, token, is_valid)

        score, _, _, logsumexp = scores_of(x, SCORE)
        score_sum += tl.where(is_valid[:, None], repeated(score, valid, token, is_valid), 0.0)
        if Z_LOSS:
            square = repeated(logsumexp * logsumexp, valid, token, is_valid)
            square_sum += tl.where(is_valid[:, None], square, 0.0)

    expert = tl.arange(0, WIDTH)
    tl.store(counts + block * (EXPERTS + 1) + expert, tl.sum(count, 0), expert < EXPERTS)
    tl.store(counts + block * (EXPERTS + 1) + EXPERTS, tl.sum(token_count))
    tl.store(score_sums + block * EXPERTS + expert, tl.sum(score_sum, 0), expert < EXPERTS)
    tl.store(square_sums + block, tl.sum(square_sum))

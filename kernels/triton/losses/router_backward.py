"""The gradient of both router losses, from scores that it computes again.

aux: score * slope * (weight - sum(score * weight))      z: factor * logsumexp * softmax
"""

import triton
import triton.language as tl

from ..common.block import block_start, grid_size
from .router_rows import load_logits, repeated, scores_of, tile_rows, tile_width, valid_tokens


@triton.jit
def router_backward(
    logits: tl.tensor,
    valid: "tl.tensor | None",
    ids: "tl.tensor | None",
    tokens: tl.tensor,
    sequences: tl.tensor,
    weights: tl.tensor,  # [sequences, EXPERTS], then z's factor
    aux_grad: "tl.tensor | None",
    z_grad: "tl.tensor | None",
    logits_grad: tl.tensor,
    THREADS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SCORE: tl.constexpr,
    Z_LOSS: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = tile_rows(EXPERTS, THREADS)
    expert = tl.arange(0, tile_width(EXPERTS))[None, :]
    aux_scale = 0.0 if aux_grad is None else tl.load(aux_grad)
    z_scale = tl.load(z_grad) * tl.load(weights + sequences * EXPERTS) if Z_LOSS else 0.0

    for first in range(block_start(ROWS), tokens, grid_size(ROWS)):
        token = first + tl.arange(0, ROWS)
        is_valid = valid_tokens(valid, token, tokens)
        if ids is None:
            sequence = 0
        else:  # after an id out of range all the weights are NaN, so any sequence's will do
            sequence = tl.load(ids + token, is_valid, other=0).to(tl.int64)[:, None]
            sequence = tl.minimum(tl.maximum(sequence, 0), sequences - 1)
        x = load_logits(logits, token, is_valid, EXPERTS)
        weight = tl.load(weights + sequence * EXPERTS + expert, expert < EXPERTS, other=0.0)

        score, slope, softmax, logsumexp = scores_of(x, SCORE)
        mean_weight = tl.sum(score * weight, 1, keep_dims=True)
        grad = score * slope * ((weight - mean_weight) * aux_scale)
        if Z_LOSS:
            grad += z_scale * logsumexp * softmax
        grad = tl.where(is_valid[:, None], repeated(grad, valid, token, is_valid), 0.0)
        is_logit = (token < tokens)[:, None] & (expert < EXPERTS)
        tl.store(logits_grad + token[:, None] * EXPERTS + expert, grad, is_logit)

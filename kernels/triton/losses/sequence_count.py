"""The first pass of the per-sequence losses: counts each sequence's choices and tokens.

Neighbouring tokens mostly share a sequence, and would queue for its few cache lines. So a program
takes a contiguous range, and counts the sequence of each tile's first token in registers.
"""

import triton
import triton.language as tl

from .router_rows import is_top_expert, load_logits, tile_rows, tile_width, valid_tokens


@triton.jit
def flush(
    counts: tl.tensor,
    lengths: tl.tensor,
    sequence: tl.tensor,
    choices: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
) -> None:
    """Adds only what is not zero, and nothing is ever held for an id out of range."""
    count, length = tl.sum(choices, 0).to(tl.int64), tl.sum(tokens).to(tl.int64)
    cells = counts + sequence * EXPERTS + tl.arange(0, tile_width(EXPERTS))
    tl.atomic_add(cells, count, count != 0, sem="relaxed")
    tl.atomic_add(lengths + sequence, length, length != 0, sem="relaxed")


@triton.jit
def sequence_count(
    logits: tl.tensor,
    valid: "tl.tensor | None",
    ids: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    topk: tl.tensor,
    block_tokens: tl.tensor,
    counts: tl.tensor,  # zeroed: [sequences, EXPERTS], [sequences], bad ids
    THREADS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = tile_rows(EXPERTS, THREADS)
    expert = tl.arange(0, tile_width(EXPERTS))[None, :]
    lengths = counts + sequences * EXPERTS
    start = tl.program_id(0) * block_tokens
    end = tl.minimum(start + block_tokens, tokens)

    held_id = tl.load(ids + start, start < end, other=0).to(tl.int64)
    held_choices = tl.zeros([ROWS, tile_width(EXPERTS)], tl.int32)
    held_tokens = tl.zeros([ROWS], tl.int32)
    for first in range(start, end, ROWS):
        token = first + tl.arange(0, ROWS)
        is_valid = valid_tokens(valid, token, end)
        first_id = tl.load(ids + first).to(tl.int64)
        sequence = tl.load(ids + token, is_valid, other=0).to(tl.int64)
        x = load_logits(logits, token, is_valid, EXPERTS)
        if first_id != held_id:
            flush(counts, lengths, held_id, held_choices, held_tokens, EXPERTS)
            held_choices, held_tokens = tl.zeros_like(held_choices), tl.zeros_like(held_tokens)
        held_id = first_id

        is_top = is_top_expert(x, is_valid, topk, logits.dtype.element_ty, EXPERTS)
        in_range = (sequence >= 0) & (sequence < sequences)
        is_held = is_valid & in_range & (sequence == held_id)
        held_choices += (is_top & is_held[:, None]).to(tl.int32)
        held_tokens += is_held.to(tl.int32)

        is_other = is_valid & ~is_held
        is_counted = is_top & (is_other & in_range)[:, None]
        tl.atomic_add(counts + sequence[:, None] * EXPERTS + expert, 1, is_counted, sem="relaxed")
        tl.atomic_add(lengths + tl.where(in_range, sequence, sequences), 1, is_other, sem="relaxed")
    flush(counts, lengths, held_id, held_choices, held_tokens, EXPERTS)

"""The targets of every depth. One thread takes each token of the whole group, and counts what it
finds ahead of it; those whose token is this rank's also write it out.

Integer counts are added atomically. Sums of weights would then depend on the order of the blocks,
so each block writes a row of its own, after the one that mtp_pack started.
"""

import triton
import triton.language as tl

from ..common.block import block_start


@triton.jit
def document_at(
    position: tl.tensor,
    boundaries: "tl.tensor | None",
    documents: tl.tensor,
    global_length: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Its start and end. The boundaries are known to be well formed, or there are none."""
    start = tl.zeros_like(position)
    end = start + global_length
    if boundaries is not None:
        low, high = start, start + documents
        candidates = documents
        while candidates > 1:
            middle = (low + high) // 2
            boundary = tl.load(boundaries + middle).to(tl.int64)
            is_before = boundary <= position
            low, start = tl.where(is_before, middle, low), tl.where(is_before, boundary, start)
            high, end = tl.where(is_before, high, middle), tl.where(is_before, end, boundary)
            candidates = (candidates + 1) // 2
    return start, end


@triton.jit
def locate(
    position: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    ranks: tl.tensor,
    ZIGZAG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The rank that holds a position, and its column there."""
    if ZIGZAG:
        chunk_length = (end - start) // (2 * ranks)
        chunk = (position - start) // chunk_length
        column = start // ranks + (position - start) % chunk_length
        rank = tl.where(chunk < ranks, chunk, 2 * ranks - 1 - chunk)
        column = tl.where(chunk < ranks, column, column + chunk_length)
    else:
        rank, column = position // length, position % length
    return rank, column


@triton.jit
def mtp_shift(
    words: tl.tensor,  # [ranks, rows, length, 1 + WEIGHTED]
    rows: tl.tensor,
    length: tl.tensor,
    boundaries: "tl.tensor | None",
    documents: tl.tensor,
    malformed: tl.tensor,
    rank: tl.tensor,
    ranks: tl.tensor,
    depth: tl.tensor,
    labels: tl.tensor,
    mask: tl.tensor,
    counts: tl.tensor,
    THREADS: tl.constexpr,
    ZIGZAG: tl.constexpr,
    WEIGHTED: tl.constexpr,
) -> None:
    global_length = ranks * length
    token = block_start(THREADS) + tl.arange(0, THREADS)
    row, position = token // global_length, token % global_length
    # With malformed boundaries, a row is one document, so that every output is still written.
    is_sound = tl.load(malformed) == 0
    start, end = document_at(position, boundaries, tl.where(is_sound, documents, 0), global_length)
    home_rank, home_column = locate(position, start, end, length, ranks, ZIGZAG)

    for shift in range(depth + 1):
        source_rank, source_column = locate(position + shift, start, end, length, ranks, ZIGZAG)
        source = (source_rank * rows + row) * length + source_column
        is_ahead = is_sound & (row < rows) & (position + shift < end)
        word = tl.load(words + source * (2 if WEIGHTED else 1), is_ahead, other=0)
        target = ((shift - 1) * rows + row) * length + home_column
        is_written = (shift > 0) & (row < rows) & (home_rank == rank)
        tl.store(labels + target, word >> 1, is_written)
        if WEIGHTED:
            bits = tl.load(words + source * 2 + 1, is_ahead, other=0).to(tl.int32)
            weight = bits.to(tl.float32, bitcast=True)
            tl.store(mask + target, weight, is_written)
            tl.store(counts + (1 + tl.program_id(0)) * (depth + 1) + shift, tl.sum(weight))
        else:
            tl.store(mask + target, word & 1 != 0, is_written)
            count = tl.sum((word & 1).to(tl.int32)).to(tl.int64)
            tl.atomic_add(counts + shift, count, sem="relaxed")

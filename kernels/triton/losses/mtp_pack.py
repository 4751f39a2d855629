"""Packs each label with its mask bit, and with its weight in a second word if it has one, so that
one collective carries all. Also checks the document boundaries, and starts the counts: at 0, or if
the boundaries are malformed at -1, which for sums of weights is NaN."""

import triton
import triton.language as tl

from ..common.block import block_start


@triton.jit
def mtp_pack(
    labels: tl.tensor,
    label_row_stride: tl.tensor,
    label_stride: tl.tensor,
    mask: tl.tensor,
    mask_row_stride: tl.tensor,
    mask_stride: tl.tensor,
    has_ignore_index: tl.tensor,
    ignore_index: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    boundaries: "tl.tensor | None",
    documents: tl.tensor,
    global_length: tl.tensor,
    granule: tl.tensor,
    depth: tl.tensor,
    words: tl.tensor,
    counts: tl.tensor,
    malformed: tl.tensor,
    THREADS: tl.constexpr,
    WEIGHTED: tl.constexpr,
) -> None:
    token = block_start(THREADS) + tl.arange(0, THREADS)
    is_token = token < rows * length
    row, column = token // tl.maximum(length, 1), token % tl.maximum(length, 1)
    label = tl.load(labels + row * label_row_stride + column * label_stride, is_token)
    weight = tl.load(mask + row * mask_row_stride + column * mask_stride, is_token)
    weight = tl.where((has_ignore_index != 0) & (label == ignore_index), 0, weight.to(tl.float32))
    word = 2 * label.to(tl.int64) + (weight != 0).to(tl.int64)
    tl.store(words + token * (2 if WEIGHTED else 1), word, is_token)
    if WEIGHTED:
        tl.store(words + token * 2 + 1, weight.to(tl.int32, bitcast=True), is_token)

    if tl.program_id(0) == 0:
        faults = tl.zeros([THREADS], tl.int32)
        if boundaries is not None:
            for first in range(0, documents, THREADS):
                document = first + tl.arange(0, THREADS)
                start = tl.load(boundaries + document, document < documents, other=0)
                end = tl.load(boundaries + document + 1, document < documents, other=0)
                is_fault = (end < start) | (end % granule != 0) | (document == 0) & (start != 0)
                is_fault |= (document == documents - 1) & (end != global_length)
                faults |= is_fault.to(tl.int32)
        is_malformed = tl.max(faults)
        count = tl.where(is_malformed != 0, float("nan") if WEIGHTED else -1.0, 0.0)
        for first in range(0, depth + 1, THREADS):
            shift = first + tl.arange(0, THREADS)
            tl.store(counts + shift, count, shift <= depth)
        tl.store(malformed, is_malformed)

"""Turns the per-sequence counts and sequence_weigh's sums into the losses and backward weights."""

import triton
import triton.language as tl

from ..common.block import block_start, grid_size, sum_of
from ..common.dependent_launch import wait_for_previous_kernel
from ..common.numbers import at_least_one, value_of


@triton.jit
def sequence_finish(
    counts: tl.tensor,
    sequences: tl.tensor,
    sums: tl.tensor,
    parts: tl.tensor,
    topk: tl.tensor,
    aux_coeff: tl.tensor,
    z_coeff: tl.tensor,
    aux: tl.tensor,
    z: tl.tensor,
    weights: tl.tensor,
    THREADS: tl.constexpr,
    EXPERTS: tl.constexpr,
    WAIT: tl.constexpr,
) -> None:
    wait_for_previous_kernel(WAIT)
    cells = sequences * EXPERTS
    lengths = counts + cells
    nan_if_bad_ids = tl.where(tl.load(lengths + sequences) == 0, 1.0, float("nan"))

    non_empty = tl.zeros([THREADS], tl.int64)
    for first in range(0, sequences, THREADS):
        sequence = first + tl.arange(0, THREADS)
        non_empty += (tl.load(lengths + sequence, sequence < sequences, other=0) > 0).to(tl.int64)
    per_sequence = value_of(aux_coeff) * nan_if_bad_ids / at_least_one(topk * tl.sum(non_empty))

    for first in range(block_start(THREADS), cells, grid_size(THREADS)):
        cell = first + tl.arange(0, THREADS)
        length = tl.load(lengths + cell // EXPERTS, cell < cells)
        excess = EXPERTS * tl.load(counts + cell, cell < cells) - topk * length
        per_count = per_sequence / (at_least_one(length) * at_least_one(length))
        tl.store(weights + cell, per_count * excess.to(tl.float32), cell < cells)

    if tl.program_id(0) == 0:
        tokens = sum_of(lengths, sequences, 1, tl.int64, THREADS)
        per_square = value_of(z_coeff) * nan_if_bad_ids / at_least_one(tokens)
        tl.store(aux, per_sequence * EXPERTS * sum_of(sums, parts, 1, tl.float32, THREADS))
        tl.store(z, per_square * sum_of(sums + parts, parts, 1, tl.float32, THREADS))
        tl.store(weights + cells, 2.0 * per_square)

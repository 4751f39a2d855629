"""Turns router_tally's parts into the losses, the counts and the backward's weights. Each block
takes 32 experts, and the block that ends last adds up the blocks' shares in a fixed order."""

import triton
import triton.language as tl

from ..common.block import sum_of
from ..common.dependent_launch import wait_for_previous_kernel
from ..common.numbers import at_least_one, value_of
from .router_rows import tile_width

COLUMNS = tl.constexpr(32)
PARTS_AT_ONCE = tl.constexpr(128)


@triton.jit
def column_sums(
    columns: tl.tensor,
    is_column: tl.tensor,
    parts: tl.tensor,
    stride: "tl.tensor | int",
    DTYPE: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros([PARTS_AT_ONCE, COLUMNS], DTYPE)
    for first in range(0, parts, PARTS_AT_ONCE):
        part = first + tl.arange(0, PARTS_AT_ONCE)[:, None]
        is_cell = (part < parts) & is_column[None, :]
        sums += tl.load(columns[None, :] + part * stride, is_cell, other=0).to(DTYPE)
    return tl.sum(sums, 0)


@triton.jit
def router_finish(
    count_parts: tl.tensor,
    count_part_count: tl.tensor,
    score_sums: tl.tensor,
    square_sums: tl.tensor,
    parts: tl.tensor,
    shares: tl.tensor,
    ticket: tl.tensor,
    running: "tl.tensor | None",
    update_running: tl.tensor,
    topk: tl.tensor,
    aux_coeff: tl.tensor,
    z_coeff: tl.tensor,
    aux: tl.tensor,
    z: tl.tensor,
    counts: tl.tensor,
    weights: tl.tensor,
    THREADS: tl.constexpr,
    EXPERTS: tl.constexpr,
    WAIT: tl.constexpr,
) -> None:
    tl.static_assert(EXPERTS <= COLUMNS * COLUMNS, "one row of columns sums the shares")
    wait_for_previous_kernel(WAIT)
    expert = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_expert = expert < EXPERTS
    count = column_sums(count_parts + expert, is_expert, count_part_count, EXPERTS + 1, tl.int64)
    score_sum = column_sums(score_sums + expert, is_expert, parts, EXPERTS, tl.float32)
    tokens = sum_of(count_parts + EXPERTS, count_part_count, EXPERTS + 1, tl.int64, THREADS)

    # The load is what the loss balances: this batch's counts, and those of earlier microbatches.
    load, total_load = count, topk * tokens
    if running is not None:
        load += tl.load(running + expert, is_expert, other=0)
        total_load += sum_of(running, EXPERTS, 1, tl.int64, THREADS)

    per_load = value_of(aux_coeff) / at_least_one(tokens) / at_least_one(total_load)
    tl.store(counts + expert, count, is_expert)
    tl.store(weights + expert, per_load * (EXPERTS * load - total_load).to(tl.float32), is_expert)
    tl.store(shares + tl.program_id(0), tl.sum((EXPERTS * load).to(tl.float32) * score_sum))

    tl.debug_barrier()  # the ticket must publish the writes of all the block's threads
    if tl.atomic_add(ticket, 1, sem="acq_rel") == tl.num_programs(0) - 1:
        block = tl.arange(0, COLUMNS)
        share = tl.load(shares + block, block < tl.num_programs(0), other=0.0, volatile=True)
        per_square = value_of(z_coeff) / at_least_one(tokens)
        tl.store(aux, per_load * tl.sum(share))
        tl.store(z, per_square * sum_of(square_sums, parts, 1, tl.float32, THREADS))
        tl.store(weights + EXPERTS, 2.0 * per_square)
        # Only now has every block read the running counts.
        if running is not None:
            each = tl.arange(0, tile_width(EXPERTS))
            is_updated = (each < EXPERTS) & (update_running != 0)
            added = tl.load(counts + each, is_updated, volatile=True)
            tl.atomic_add(running + each, added, is_updated, sem="relaxed")

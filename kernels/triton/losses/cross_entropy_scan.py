"""Reads the logits once. Each block summarises one part of one row."""

import triton
import triton.language as tl

from ..common.dependent_launch import launch_dependents
from .cross_entropy import (
    NO_COLUMN,
    aligned,
    batch_place,
    distance_from,
    load_batch,
    moved_sums,
    offset_of,
    row_part,
    shift_for,
    shifted_exp,
    store_summary,
)
from .logit_transform import transform_of, z_of


@triton.jit
def _z_where(
    is_there: tl.tensor, x: tl.tensor, transform: tl.tuple, config: tl.constexpr
) -> tl.tensor:
    """A logit that is not there reads as -inf, which a cap would lift."""
    z = z_of(x, transform, config)
    return tl.where(is_there, z, float("-inf")) if config.caps else z


@triton.jit
def cross_entropy_scan(
    logits: tl.tensor,
    logit_layout: tl.tuple,
    labels: tl.tensor,
    label_layout: tl.tuple,
    ignore_index: tl.tensor,
    rows: tl.tensor,
    first_class: tl.tensor,  # these logits are of so many `classes` from this one on
    classes: tl.tensor,
    parts: tl.tensor,
    first_part: tl.tensor,
    summaries: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    config: tl.constexpr,
) -> None:
    launch_dependents(config.dependent_launch)
    row, part = tl.program_id(0) // parts.to(tl.int32), tl.program_id(0) % parts.to(tl.int32)
    x = logits + offset_of(row, logit_layout)
    label = tl.load(labels + offset_of(row, label_layout)).to(tl.int64)
    width = classes.to(tl.int32)
    if not config.argmax:
        width = tl.where(label == ignore_index, 0, width)
    head, tail, first, end = row_part(x, width, part, config)
    transform = transform_of(logit_scale, softcap, config)

    has_label = (part == 0) & (label >= first_class) & (label < first_class + classes)
    label_logit = tl.load(x + (label - first_class), has_label, other=float("nan")).to(tl.float32)

    # Each thread starts from one column of the head or the tail, if there is one for it.
    thread = tl.arange(0, config.threads)
    argmax = tl.where(thread < head, thread, tail + thread - head)
    is_edge = (part == (parts - 1 if config.edges_last else 0)) & (argmax < width)
    edge = tl.load(x + argmax, is_edge, other=float("-inf")).to(tl.float32)
    largest = tl.maximum(edge, float("-inf"))  # which passes over a NaN
    edge = _z_where(is_edge, edge, transform, config)
    exp_sum = shifted_exp(edge, shift_for(z_of(largest, transform, config)))
    logit_sum = tl.where(is_edge, edge, 0.0)
    distance_sum = tl.zeros([config.threads], tl.float32)  # the one exp is 0 or at the shift

    for vector in range(first, end, config.loads * config.threads):
        start = head + vector * config.vector
        batch = load_batch(aligned(x + start, config), end - vector, config)
        before = largest
        for load in tl.static_range(config.loads):
            largest = tl.maximum(largest, tl.max(batch[load], 1).to(tl.float32))
        shift = shift_for(z_of(largest, transform, config))
        exp_sum, moved = moved_sums(exp_sum, distance_sum, z_of(before, transform, config), shift)
        if config.entropy:
            distance_sum = moved
        largest_at = tl.full([config.threads], NO_COLUMN, tl.int32)  # from its first column
        for load in tl.static_range(config.loads):
            _, is_there = batch_place(load, end - vector, config)
            values = batch[load].to(tl.float32)
            z = _z_where(is_there, values, transform, config)
            exps = shifted_exp(z, shift[:, None])
            exp_sum += tl.sum(exps, 1)
            if config.smoothing:
                logit_sum += tl.sum(tl.where(is_there, z, 0.0), 1)
            if config.entropy:
                distance_sum += tl.sum(exps * distance_from(z, shift[:, None]), 1)
            if config.argmax:
                at = load * config.threads * config.vector + tl.arange(0, config.vector)[None, :]
                at = tl.where(values == largest[:, None], at, NO_COLUMN)
                largest_at = tl.minimum(largest_at, tl.min(at, 1))
        if config.argmax:
            column = start + thread * config.vector + largest_at
            is_earlier_tie = (largest_at != NO_COLUMN) & (column < argmax)  # with the tail
            argmax = tl.where((largest > before) | is_earlier_tie, column, argmax)

    of_block = tl.max(largest)
    first_largest = tl.full([], NO_COLUMN, tl.int32)
    if config.argmax:
        first_largest = tl.min(tl.where(largest == of_block, argmax, NO_COLUMN))
        first_largest += first_class.to(tl.int32)
    shift = shift_for(z_of(of_block, transform, config))
    exp_sum, moved = moved_sums(exp_sum, distance_sum, z_of(largest, transform, config), shift)
    summary = (
        of_block,
        tl.sum(exp_sum),
        tl.sum(logit_sum) if config.smoothing else tl.zeros([], tl.float32),
        label_logit,
        first_largest,
        tl.sum(moved) if config.entropy else tl.zeros([], tl.float32),
    )
    own = summaries + (first_part + part) * (5 + config.entropy) * rows + row
    store_summary(own, rows, summary, None, config)

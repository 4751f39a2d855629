"""Merges each row's summaries in a fixed order, and gives its loss. Before a collective it is given
`merged` instead, and stops there, so that every rank sends one summary a row."""

import triton
import triton.language as tl

from ..common.dependent_launch import wait_for_previous_kernel
from ..common.numbers import value_of
from .cross_entropy import NO_COLUMN, moved_sums, offset_of, shift_for, store_summary
from .logit_transform import transform_of, z_of


@triton.jit
def cross_entropy_finish(
    summaries: tl.tensor,
    parts: tl.tensor,
    part_stride: tl.tensor,
    rows: tl.tensor,
    labels: tl.tensor,
    label_layout: tl.tuple,
    ignore_index: tl.tensor,
    allow_unknown_labels: tl.tensor,
    vocab_size: tl.tensor,
    label_smoothing: tl.tensor,
    z_coeff: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    merged: "tl.tensor | None",
    losses: "tl.tensor | None",
    statistics: "tl.tensor | None",
    argmax: "tl.tensor | None",
    entropy: "tl.tensor | None",
    config: tl.constexpr,
) -> None:
    THREADS: tl.constexpr = config.threads
    wait_for_previous_kernel(config.wait)
    transform = transform_of(logit_scale, softcap, config)
    row = tl.program_id(0) * THREADS + tl.arange(0, THREADS)
    is_row = row < rows
    largest = tl.full([THREADS], float("-inf"), tl.float32)
    exp_sum, logit_sum = tl.zeros([THREADS], tl.float32), tl.zeros([THREADS], tl.float32)
    distance_sum = tl.zeros([THREADS], tl.float32)
    label_logit = tl.full([THREADS], float("nan"), tl.float32)
    first_largest = tl.full([THREADS], NO_COLUMN, tl.int32)
    for part in range(parts):
        at = summaries + part * part_stride + row
        before, other = largest, tl.load(at, is_row)
        column = tl.load(at + 4 * rows, is_row).to(tl.int32, bitcast=True)
        wins = (other > before) | (other == before) & (column < first_largest)
        first_largest = tl.where(wins, column, first_largest)
        largest = tl.maximum(before, other)
        shift = shift_for(z_of(largest, transform, config))
        own = moved_sums(exp_sum, distance_sum, z_of(before, transform, config), shift)
        of_part = tl.load(at + 5 * rows, is_row) if config.entropy else distance_sum
        added = moved_sums(
            tl.load(at + rows, is_row), of_part, z_of(other, transform, config), shift
        )
        exp_sum = own[0] + added[0]
        if config.entropy:
            distance_sum = own[1] + added[1]
        logit_sum += tl.load(at + 2 * rows, is_row)
        label_logit = tl.maximum(label_logit, tl.load(at + 3 * rows, is_row))  # passes over a NaN

    if merged is not None:
        summary = largest, exp_sum, logit_sum, label_logit, first_largest, distance_sum
        store_summary(merged + row, rows, summary, is_row, config)
    if losses is not None and statistics is not None:
        smoothing, z_coeff = value_of(label_smoothing), value_of(z_coeff)
        shift, log_sum = shift_for(z_of(largest, transform, config)), tl.log(exp_sum)
        label = tl.load(labels + offset_of(row, label_layout), is_row)
        is_unknown = (label < 0) | (label >= vocab_size)
        label_logit = z_of(label_logit, transform, config)
        label_logit = tl.where(is_unknown & (allow_unknown_labels != 0), shift, label_logit)
        loss = (shift - label_logit) + log_sum
        uniform = (shift - logit_sum / vocab_size.to(tl.float32)) + log_sum
        loss = tl.where(smoothing != 0, (1 - smoothing) * loss + smoothing * uniform, loss)
        loss += z_coeff * (shift + log_sum) * (shift + log_sum)
        is_ignored = label == ignore_index
        tl.store(losses + row, tl.where(is_ignored, 0.0, loss), is_row)

        # A label that was never found makes the gradient NaN too, which a loss scaler will see.
        is_sound = is_ignored | (label_logit == label_logit)
        tl.store(statistics + row, shift, is_row)
        tl.store(statistics + rows + row, tl.where(is_sound, exp_sum, float("nan")), is_row)
        if entropy is not None:
            mean_distance = tl.div_rn(distance_sum, exp_sum)
            tl.store(statistics + 2 * rows + row, mean_distance, is_row)
            tl.store(entropy + row, tl.where(is_ignored, 0.0, log_sum - mean_distance), is_row)
    if argmax is not None:
        has_argmax = exp_sum > 0
        if config.caps:
            has_argmax &= largest > float("-inf")
        tl.store(argmax + row, tl.where(has_argmax, first_largest, -1), is_row)

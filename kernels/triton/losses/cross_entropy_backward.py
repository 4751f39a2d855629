"""The gradient of the logits. With incoming gradients g of a token's loss and h of its entropy, and
p = softmax(z), it is dz / dx times

    g * (p * (1 + 2 z_coeff logsumexp) - smoothing / vocab_size - (1 - smoothing) [is the label])
      - h * p * (log p + entropy)

`grad` may be `logits` itself, since a thread writes only what it has read.
"""

import triton
import triton.language as tl

from ..common.numbers import value_of
from .cross_entropy import (
    aligned,
    batch_place,
    distance_from,
    load_batch,
    offset_of,
    row_part,
    shifted_exp,
)
from .logit_transform import slope_of_cap, transform_of, z_of


@triton.jit
def gradient_of(
    x: tl.tensor,
    column: tl.tensor,
    is_plain: "tl.tensor | bool",
    of_row: tl.tuple,
    config: tl.constexpr,
) -> tl.tensor:
    """Each thread's vector begins at `column`. Plain ones hold neither the label nor padding."""
    transform, shift, scale, per_distance, uniform, at_label, label, classes = of_row
    x = x.to(tl.float32)
    z = z_of(x, transform, config)
    if config.entropy:
        scale = tl.fma(distance_from(z, shift), per_distance, scale)
    grad = tl.fma(shifted_exp(z, shift), scale, -uniform)
    if config.caps:
        slope = slope_of_cap(x, transform)
    if not is_plain:
        within = tl.arange(0, x.shape[1])[None, :]
        grad = tl.where(within == label - column, grad - at_label, grad)
        grad = tl.where(within < classes - column, grad, 0.0)
        if config.caps:
            slope = tl.where(within < classes - column, slope, 0.0)
    return grad * slope if config.caps else grad


@triton.jit
def cross_entropy_backward(
    loss_grad: tl.tensor,
    loss_grad_layout: tl.tuple,
    entropy_grad: "tl.tensor | None",
    entropy_grad_layout: tl.tuple,
    logits: tl.tensor,
    logit_layout: tl.tuple,
    labels: tl.tensor,
    label_layout: tl.tuple,
    ignore_index: tl.tensor,
    statistics: tl.tensor,
    rows: tl.tensor,
    first_class: tl.tensor,
    classes: tl.tensor,  # the columns from here on are padding
    width: tl.tensor,
    parts: tl.tensor,
    vocab_size: tl.tensor,
    label_smoothing: tl.tensor,
    z_coeff: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.tensor,
    config: tl.constexpr,
) -> None:
    row, part = tl.program_id(0) // parts.to(tl.int32), tl.program_id(0) % parts.to(tl.int32)
    x = logits + offset_of(row, logit_layout)
    dx = grad + row * grad_stride  # the plan has made sure that its head is x's
    head, tail, first, end = row_part(x, width.to(tl.int32), part, config)

    label = tl.load(labels + offset_of(row, label_layout)).to(tl.int64)
    g = tl.load(loss_grad + offset_of(row, loss_grad_layout))
    shift, exp_sum = tl.load(statistics + row), tl.load(statistics + rows + row)
    smoothing, z_coeff = value_of(label_smoothing), value_of(z_coeff)
    has_label = (label >= first_class) & (label < first_class + classes)
    h = 0.0
    if entropy_grad is not None:
        h = tl.load(entropy_grad + offset_of(row, entropy_grad_layout))
    is_zero = (label == ignore_index) | (g == 0) & (h == 0)  # all padding, and so not read
    transform = transform_of(logit_scale, softcap, config)
    if config.scales:
        g, h = g * transform[0], h * transform[0]
    label = tl.where(has_label, label - first_class, -1).to(tl.int32)
    classes = tl.where(is_zero, 0, classes).to(tl.int32)
    per_probability = g * (1 + 2 * z_coeff * (shift + tl.log(exp_sum)))
    if config.entropy:  # log p + entropy is a distance from the shift, less the mean of those
        per_probability += h * tl.load(statistics + 2 * rows + row)
    scale = per_probability / exp_sum
    uniform = g * smoothing / vocab_size.to(tl.float32)
    of_row = transform, shift, scale, -h / exp_sum, uniform, g * (1 - smoothing), label, classes

    thread = tl.arange(0, config.threads)[:, None]
    column = tl.where(thread < head, thread, tail + thread - head)
    is_edge = (part == 0) & (column < width)
    edge = gradient_of(tl.load(x + column, is_edge), column, False, of_row, config)
    tl.store(dx + column, edge, is_edge)

    SIZE: tl.constexpr = config.threads * config.vector
    for vector in range(first, end, config.loads * config.threads):
        start = head + vector * config.vector
        batch = load_batch(aligned(x + start, config), tl.where(is_zero, 0, end - vector), config)
        for load in tl.static_range(config.loads):
            low, high = start + load * SIZE, start + (load + 1) * SIZE
            is_plain = ((label < low) | (label >= high)) & (high <= classes)
            own = low + thread * config.vector
            values = gradient_of(batch[load], own, is_plain, of_row, config)
            offset, is_there = batch_place(load, end - vector, config)
            tl.store(aligned(dx + start, config) + offset, values, is_there)

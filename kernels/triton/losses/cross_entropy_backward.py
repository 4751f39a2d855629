"""The gradient of the logits, for a token's incoming gradient g:

    g * (softmax * (1 + 2 z logsumexp) - smoothing / vocab_size - (1 - smoothing) [is the label])

`grad` may be `logits` itself, since a thread writes only what it has read.
"""

import triton
import triton.language as tl

from ..common.numbers import value_of
from .cross_entropy import aligned, batch_place, load_batch, offset_of, row_part, shifted_exp


@triton.jit
def gradient_of(
    x: tl.tensor, column: tl.tensor, is_plain: "tl.tensor | bool", of_row: tl.tuple
) -> tl.tensor:
    """Each thread's vector begins at `column`. Plain ones hold neither the label nor padding."""
    shift, scale, uniform, at_label, label, classes = of_row
    grad = tl.fma(shifted_exp(x.to(tl.float32), shift), scale, -uniform)
    if not is_plain:
        within = tl.arange(0, x.shape[1])[None, :]
        grad = tl.where(within == label - column, grad - at_label, grad)
        grad = tl.where(within < classes - column, grad, 0.0)
    return grad.to(x.dtype)


@triton.jit
def cross_entropy_backward(
    loss_grad: tl.tensor,
    loss_grad_layout: tl.tuple,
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
    is_zero = (label == ignore_index) | (g == 0)  # such a row is all padding, and is not read
    label = tl.where(has_label, label - first_class, -1).to(tl.int32)
    classes = tl.where(is_zero, 0, classes).to(tl.int32)
    scale = g * (1 + 2 * z_coeff * (shift + tl.log(exp_sum))) / exp_sum
    uniform = g * smoothing / vocab_size.to(tl.float32)
    of_row = shift, scale, uniform, g * (1 - smoothing), label, classes

    thread = tl.arange(0, config.threads)[:, None]
    column = tl.where(thread < head, thread, tail + thread - head)
    is_edge = (part == 0) & (column < width)
    tl.store(dx + column, gradient_of(tl.load(x + column, is_edge), column, False, of_row), is_edge)

    SIZE: tl.constexpr = config.threads * config.vector
    for vector in range(first, end, config.loads * config.threads):
        start = head + vector * config.vector
        batch = load_batch(aligned(x + start, config), tl.where(is_zero, 0, end - vector), config)
        for load in tl.static_range(config.loads):
            low, high = start + load * SIZE, start + (load + 1) * SIZE
            is_plain = ((label < low) | (label >= high)) & (high <= classes)
            values = gradient_of(batch[load], low + thread * config.vector, is_plain, of_row)
            offset, is_there = batch_place(load, end - vector, config)
            tl.store(aligned(dx + start, config) + offset, values, is_there)

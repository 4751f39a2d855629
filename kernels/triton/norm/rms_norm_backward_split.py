"""The backward in one launch and with no workspace: for few rows, very wide rows, or dx alone."""

import triton
import triton.language as tl

from ..common.dependent_launch import wait_then_launch_dependents
from .gradients import (
    accumulate_dweight,
    earlier_dweight,
    load_terms,
    write_before_mean,
    write_dweight,
    write_gradients,
    write_gradients_of_held_rows,
)
from .tiles import load_gamma, load_rstd, piece_columns


@triton.jit
def _sum_strip(
    inputs: tl.tuple, rstds: tl.tensor, dweight: tl.tensor, shape: tl.tuple, config: tl.constexpr
) -> None:
    STRIPS_PER_GROUP: tl.constexpr = config.strips // config.groups
    group = 0 if config.groups == 1 else tl.program_id(0) // STRIPS_PER_GROUP
    strip = tl.program_id(0) - group * STRIPS_PER_GROUP
    columns = strip * config.strip_columns + tl.arange(0, config.strip_columns)
    dweight += group * config.hidden
    earlier = earlier_dweight(dweight, columns, config)

    sums = tl.zeros((config.strip_rows, config.strip_columns), tl.float32)
    for first in tl.range(0, shape[0] // config.groups, config.strip_rows, num_stages=3):
        rows = (first + tl.arange(0, config.strip_rows)) * config.groups + group
        terms = load_terms(inputs, 1.0, load_rstd(rstds, rows, shape), rows, columns, shape, config)
        sums = accumulate_dweight(sums, terms)
    write_dweight(dweight, tl.sum(sums, 0), earlier, columns, config)


@triton.jit
def _held_rows(
    inputs: tl.tuple,
    outputs: tl.tuple,
    weight: "tl.tensor | None",
    rstd: tl.tensor,
    rows: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> None:
    pieces: tl.tuple = ()
    for i in tl.static_range(config.pieces):
        columns = piece_columns(i, config)
        gamma = load_gamma(weight, columns, config, rows)
        pieces += (load_terms(inputs, gamma, rstd, rows, columns, shape, config),)
    write_gradients_of_held_rows(outputs, pieces, rstd, rows, shape, config)


@triton.jit
def _wide_rows(
    inputs: tl.tuple,
    outputs: tl.tuple,
    weight: "tl.tensor | None",
    rstd: tl.tensor,
    rows: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> None:
    """Registers hold one slab at a time, so each is read twice."""
    slab = tl.arange(0, config.columns)
    gamma = load_gamma(weight, slab, config, rows)
    first = load_terms(inputs, gamma, rstd, rows, slab, shape, config)
    dot = tl.sum(first.dxhat * first.xhat, 1)
    for start in range(config.columns, config.hidden, config.columns):
        gamma = load_gamma(weight, start + slab, config, rows)
        terms = load_terms(inputs, gamma, rstd, rows, start + slab, shape, config)
        dot += tl.sum(terms.dxhat * terms.xhat, 1)
    minus_mean = (dot * (-1.0 / config.hidden))[:, None]

    for start in range(0, config.hidden, config.columns):
        gamma = load_gamma(weight, start + slab, config, rows)
        terms = load_terms(inputs, gamma, rstd, rows, start + slab, shape, config)
        write_before_mean(outputs, terms, rows, start + slab, shape, config)
        write_gradients(outputs, terms, minus_mean, rstd, rows, start + slab, shape, config)


@triton.jit
def rms_norm_backward_split(
    dy: tl.tensor,
    dy_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    add: "tl.tensor | None",
    add_strides: "tl.tuple | None",
    gate: "tl.tensor | None",
    gate_strides: "tl.tuple | None",
    rstds: tl.tensor,
    weight: "tl.tensor | None",
    dx: "tl.tensor | None",
    second_dx: "tl.tensor | None",
    dweight: "tl.tensor | None",
    shape: tl.tuple,
    config: tl.constexpr,
) -> None:
    """The first programs each sum a strip of columns over all tokens; the others write dx.

    The weight gradient needs only the inputs, so it need not wait for dx.
    """
    inputs = dy, dy_strides, x, x_strides, gate, gate_strides
    outputs = dx, second_dx, add, add_strides
    program = tl.program_id(0)
    wait_then_launch_dependents(config.wait)

    if program < config.strips:
        if dweight is not None:
            _sum_strip(inputs, rstds, dweight, shape, config)

    elif dx is not None or second_dx is not None:
        rows = (program - config.strips).to(tl.int64) * config.rows + tl.arange(0, config.rows)
        rstd = load_rstd(rstds, rows, shape)
        if config.hidden <= config.pieces * config.columns:
            _held_rows(inputs, outputs, weight, rstd, rows, shape, config)
        else:
            _wide_rows(inputs, outputs, weight, rstd, rows, shape, config)

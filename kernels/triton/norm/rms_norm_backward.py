"""The backward for many rows: dx, and one partial weight gradient for each program."""

import triton
import triton.language as tl

from ..common.dependent_launch import launch_dependents, wait_then_launch_dependents
from .tiles import (
    load_dy_and_xhat,
    load_gamma,
    load_rstd,
    piece_columns,
    rounded_if_asked,
    write_dx,
    write_dx_of_held_rows,
)


@triton.jit
def _held_rows(
    inputs: tl.tuple,
    outputs: tl.tuple,
    gamma: tl.tuple,
    sums: tl.tuple,
    rstd: tl.tensor,
    rows: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> tl.tuple:
    """Writes dx for rows that stay in registers, and returns `sums` with their terms added."""
    new_sums: tl.tuple = ()
    dxhats: tl.tuple = ()
    xhats: tl.tuple = ()
    for i in tl.static_range(config.pieces):
        dy, xhat = load_dy_and_xhat(inputs, rstd, rows, piece_columns(i, config), shape, config)
        new_sums += (tl.fma(dy, rounded_if_asked(xhat, inputs[2], config), sums[i]),)
        dxhats += (dy * gamma[i],)
        xhats += (xhat,)
    if outputs[0] is not None:
        write_dx_of_held_rows(outputs, dxhats, xhats, rstd, rows, shape, config)
    return new_sums


@triton.jit
def _wide_rows(
    inputs: tl.tuple,
    outputs: tl.tuple,
    weight: tl.tensor,
    sums: tl.tuple,
    rstd: tl.tensor,
    rows: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> tl.tuple:
    """The same for rows of two slabs. Registers hold one at a time, so the first is read again."""
    first, second = piece_columns(0, config), piece_columns(1, config)
    dy, xhat = load_dy_and_xhat(inputs, rstd, rows, first, shape, config)
    first_sums = tl.fma(dy, rounded_if_asked(xhat, inputs[2], config), sums[0])
    dot = tl.sum(dy * load_gamma(weight, first, config) * xhat, 1)
    dy, xhat = load_dy_and_xhat(inputs, rstd, rows, second, shape, config)
    second_sums = tl.fma(dy, rounded_if_asked(xhat, inputs[2], config), sums[1])
    dxhat = dy * load_gamma(weight, second, config)
    dot += tl.sum(dxhat * xhat, 1)

    if outputs[0] is not None:
        minus_mean = (dot * (-1.0 / config.hidden))[:, None]
        write_dx(outputs, tl.fma(xhat, minus_mean, dxhat), rstd, rows, second, shape, config)
        dy, xhat = load_dy_and_xhat(inputs, rstd, rows, first, shape, config)
        dxhat = dy * load_gamma(weight, first, config)
        write_dx(outputs, tl.fma(xhat, minus_mean, dxhat), rstd, rows, first, shape, config)
    return first_sums, second_sums


@triton.jit
def rms_norm_backward(
    dy: tl.tensor,
    dy_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    add: "tl.tensor | None",
    add_strides: "tl.tuple | None",
    rstds: tl.tensor,
    weight: "tl.tensor | None",
    dx: "tl.tensor | None",
    second_dx: "tl.tensor | None",
    partials: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> None:
    """One persistent program per SM walks over tiles of rows, with its loads pipelined."""
    HOLDS_ROWS: tl.constexpr = config.hidden <= config.pieces * config.columns
    PARTS: tl.constexpr = config.pieces if HOLDS_ROWS else 2
    tl.static_assert(config.hidden <= PARTS * config.columns)
    inputs = dy, dy_strides, x, x_strides
    outputs = dx, second_dx, add, add_strides
    wait_then_launch_dependents(config.wait)

    sums: tl.tuple = ()
    gamma: tl.tuple = ()
    for i in tl.static_range(PARTS):
        sums += (tl.zeros((config.rows, config.columns), tl.float32),)
        if HOLDS_ROWS:
            gamma += (load_gamma(weight, piece_columns(i, config), config),)

    program = tl.program_id(0).to(tl.int64)
    step = tl.num_programs(0) * config.rows
    for tile in tl.range(program * config.rows, shape[0], step, num_stages=config.stages):
        rows = tile + tl.arange(0, config.rows)
        rstd = load_rstd(rstds, rows, shape)
        if HOLDS_ROWS:
            sums = _held_rows(inputs, outputs, gamma, sums, rstd, rows, shape, config)
        else:
            sums = _wide_rows(inputs, outputs, weight, sums, rstd, rows, shape, config)

    launch_dependents(config.dependent_launch)
    partial = partials + program * config.hidden
    for i in tl.static_range(PARTS):
        columns = piece_columns(i, config)
        tl.store(partial + columns, tl.sum(sums[i], 0), columns < config.hidden)

"""The backward in one launch and with no workspace: for few rows, very wide rows, or dx alone."""

import triton
import triton.language as tl

from ..common.dependent_launch import wait_then_launch_dependents
from .tiles import (
    earlier_dweight,
    load_dy_and_xhat,
    load_gamma,
    load_rstd,
    piece_columns,
    rounded_if_asked,
    write_dweight,
    write_dx,
    write_dx_of_held_rows,
)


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
    dxhats: tl.tuple = ()
    xhats: tl.tuple = ()
    for i in tl.static_range(config.pieces):
        columns = piece_columns(i, config)
        dy, xhat = load_dy_and_xhat(inputs, rstd, rows, columns, shape, config)
        dxhats += (dy * load_gamma(weight, columns, config),)
        xhats += (xhat,)
    write_dx_of_held_rows(outputs, dxhats, xhats, rstd, rows, shape, config)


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
    dy, xhat = load_dy_and_xhat(inputs, rstd, rows, slab, shape, config)
    dot = tl.sum(dy * load_gamma(weight, slab, config) * xhat, 1)
    for start in range(config.columns, config.hidden, config.columns):
        dy, xhat = load_dy_and_xhat(inputs, rstd, rows, start + slab, shape, config)
        dot += tl.sum(dy * load_gamma(weight, start + slab, config) * xhat, 1)
    minus_mean = (dot * (-1.0 / config.hidden))[:, None]

    for start in range(0, config.hidden, config.columns):
        columns = start + slab
        dy, xhat = load_dy_and_xhat(inputs, rstd, rows, columns, shape, config)
        dxhat = dy * load_gamma(weight, columns, config)
        write_dx(outputs, tl.fma(xhat, minus_mean, dxhat), rstd, rows, columns, shape, config)


@triton.jit
def rms_norm_backward_split(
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
    dweight: "tl.tensor | None",
    shape: tl.tuple,
    config: tl.constexpr,
) -> None:
    """The first programs each sum a strip of columns over all rows; the others write dx.

    The weight gradient needs only x, dy and rstd, so it need not wait for dx.
    """
    inputs = dy, dy_strides, x, x_strides
    outputs = dx, second_dx, add, add_strides
    program = tl.program_id(0)
    wait_then_launch_dependents(config.wait)

    if program < config.strips:
        if dweight is not None:
            strip = program * config.strip_columns + tl.arange(0, config.strip_columns)
            earlier = earlier_dweight(dweight, strip, config)
            sums = tl.zeros((config.strip_rows, config.strip_columns), tl.float32)
            for first in tl.range(0, shape[0], config.strip_rows, num_stages=3):
                lines = first + tl.arange(0, config.strip_rows)
                scale = load_rstd(rstds, lines, shape)
                a, b = load_dy_and_xhat(inputs, scale, lines, strip, shape, config)
                sums = tl.fma(a, rounded_if_asked(b, x, config), sums)
            write_dweight(dweight, tl.sum(sums, 0), earlier, strip, config)

    elif dx is not None:
        rows = (program - config.strips).to(tl.int64) * config.rows + tl.arange(0, config.rows)
        rstd = load_rstd(rstds, rows, shape)
        if config.hidden <= config.pieces * config.columns:
            _held_rows(inputs, outputs, weight, rstd, rows, shape, config)
        else:
            _wide_rows(inputs, outputs, weight, rstd, rows, shape, config)

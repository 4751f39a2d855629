"""The backward in one launch and with no workspace: for few rows, very wide rows, or dx alone."""

import triton
import triton.language as tl

from .tiles import (
    load_dy_and_xhat,
    load_gamma,
    load_rstd,
    rounded_if_asked,
    write_dweight,
    write_dx,
)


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
    HIDDEN: tl.constexpr,
    LEVELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    ROUND_BEFORE_WEIGHT: tl.constexpr,
    STRIPS: tl.constexpr,
    STRIP_ROWS: tl.constexpr,
    STRIP_COLUMNS: tl.constexpr,
    ACCUMULATES: tl.constexpr,
) -> None:
    """The first STRIPS programs each sum a strip of columns over all rows; the others write dx.

    The weight gradient needs only x, dy and rstd, so it need not wait for dx.
    """
    inputs = dy, dy_strides, x, x_strides
    outputs = dx, second_dx, add, add_strides
    program = tl.program_id(0)

    if program < STRIPS:
        if dweight is not None:
            strip = program * STRIP_COLUMNS + tl.arange(0, STRIP_COLUMNS)
            sums = tl.zeros((STRIP_ROWS, STRIP_COLUMNS), tl.float32)
            for first in tl.range(0, shape[0], STRIP_ROWS, num_stages=3):
                lines = first + tl.arange(0, STRIP_ROWS)
                scale = load_rstd(rstds, lines, shape)
                a, b = load_dy_and_xhat(inputs, scale, lines, strip, shape, HIDDEN, LEVELS)
                sums = tl.fma(a, rounded_if_asked(b, x, ROUND_BEFORE_WEIGHT), sums)
            write_dweight(dweight, tl.sum(sums, 0), strip, HIDDEN, ACCUMULATES)

    elif dx is not None:
        rows = (program - STRIPS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        slab = tl.arange(0, COLUMNS)
        rstd = load_rstd(rstds, rows, shape)

        gradient, xhat = load_dy_and_xhat(inputs, rstd, rows, slab, shape, HIDDEN, LEVELS)
        dxhat = gradient * load_gamma(weight, slab, HIDDEN, ZERO_CENTERED)
        dot = tl.sum(dxhat * xhat, 1)
        for start in range(COLUMNS, HIDDEN, COLUMNS):
            columns = start + slab
            gradient, xhat = load_dy_and_xhat(inputs, rstd, rows, columns, shape, HIDDEN, LEVELS)
            dxhat = gradient * load_gamma(weight, columns, HIDDEN, ZERO_CENTERED)
            dot += tl.sum(dxhat * xhat, 1)
        minus_mean = (dot * (-1.0 / HIDDEN))[:, None]

        for start in range(0, HIDDEN, COLUMNS):
            columns = start + slab
            if HIDDEN > COLUMNS:
                gradient, xhat = load_dy_and_xhat(
                    inputs, rstd, rows, columns, shape, HIDDEN, LEVELS
                )
                dxhat = gradient * load_gamma(weight, columns, HIDDEN, ZERO_CENTERED)
            projected = tl.fma(xhat, minus_mean, dxhat)
            write_dx(outputs, projected, rstd, rows, columns, shape, HIDDEN, LEVELS)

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
    config: tl.constexpr,
) -> None:
    """The first programs each sum a strip of columns over all rows; the others write dx.

    The weight gradient needs only x, dy and rstd, so it need not wait for dx.
    """
    inputs = dy, dy_strides, x, x_strides
    outputs = dx, second_dx, add, add_strides
    program = tl.program_id(0)

    if program < config.strips:
        if dweight is not None:
            strip = program * config.strip_columns + tl.arange(0, config.strip_columns)
            sums = tl.zeros((config.strip_rows, config.strip_columns), tl.float32)
            for first in tl.range(0, shape[0], config.strip_rows, num_stages=3):
                lines = first + tl.arange(0, config.strip_rows)
                scale = load_rstd(rstds, lines, shape)
                a, b = load_dy_and_xhat(inputs, scale, lines, strip, shape, config)
                sums = tl.fma(a, rounded_if_asked(b, x, config), sums)
            write_dweight(dweight, tl.sum(sums, 0), strip, config)

    elif dx is not None:
        rows = (program - config.strips).to(tl.int64) * config.rows + tl.arange(0, config.rows)
        slab = tl.arange(0, config.columns)
        rstd = load_rstd(rstds, rows, shape)

        gradient, xhat = load_dy_and_xhat(inputs, rstd, rows, slab, shape, config)
        dxhat = gradient * load_gamma(weight, slab, config)
        dot = tl.sum(dxhat * xhat, 1)
        for start in range(config.columns, config.hidden, config.columns):
            columns = start + slab
            gradient, xhat = load_dy_and_xhat(inputs, rstd, rows, columns, shape, config)
            dxhat = gradient * load_gamma(weight, columns, config)
            dot += tl.sum(dxhat * xhat, 1)
        minus_mean = (dot * (-1.0 / config.hidden))[:, None]

        for start in range(0, config.hidden, config.columns):
            columns = start + slab
            if config.hidden > config.columns:
                gradient, xhat = load_dy_and_xhat(inputs, rstd, rows, columns, shape, config)
                dxhat = gradient * load_gamma(weight, columns, config)
            projected = tl.fma(xhat, minus_mean, dxhat)
            write_dx(outputs, projected, rstd, rows, columns, shape, config)

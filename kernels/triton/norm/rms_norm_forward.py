"""y = h * rstd * gamma, where h = x + residual as it is stored and rstd = rsqrt(mean(h²) + eps)."""

import triton
import triton.language as tl

from ..common.dependent_launch import wait_then_launch_dependents
from ..common.numbers import rsqrt
from .tiles import load_gamma, load_packed, piece_columns, rounded_if_asked, store_tile


@triton.jit
def _load_slab(
    inputs: tl.tuple,
    sum_out: "tl.tensor | None",
    rows: tl.tensor,
    start: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
    IS_FIRST_READ: tl.constexpr,
) -> tl.tuple:
    """The pieces of h from column `start` on. The first read of them stores the sum."""
    x, x_strides, residual, residual_strides = inputs
    xs: tl.tuple = ()
    residuals: tl.tuple = ()
    h: tl.tuple = ()
    for i in tl.static_range(config.pieces):
        columns = start + piece_columns(i, config)
        xs += (load_packed(x, x_strides, rows, columns, shape, config),)
        if residual is not None:
            residuals += (load_packed(residual, residual_strides, rows, columns, shape, config),)
    for i in tl.static_range(config.pieces):
        piece = xs[i].to(tl.float32)
        if residual is not None:
            piece += residuals[i].to(tl.float32)
        if sum_out is not None:
            stored = piece.to(sum_out.dtype.element_ty)
            if IS_FIRST_READ:
                store_tile(sum_out, stored, rows, start + piece_columns(i, config), shape, config)
            piece = stored.to(tl.float32)
        h += (piece,)
    return h


@triton.jit
def _pairwise_row_sums(values: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """`tl.sum` adds in an order that follows the tile's alignment. A pair has only one order."""
    for level in tl.static_range(1, config.columns.value.bit_length()):
        values = tl.sum(tl.reshape(values, config.rows, config.columns >> level, 2), 2)
    return tl.reshape(values, config.rows)


@triton.jit
def rms_norm_forward(
    x: tl.tensor,
    x_strides: tl.tuple,
    residual: "tl.tensor | None",
    residual_strides: "tl.tuple | None",
    weight: "tl.tensor | None",
    y: tl.tensor,
    rstd_out: tl.tensor,
    sum_out: "tl.tensor | None",
    shape: tl.tuple,
    eps: tl.tensor,
    eps_tensor: "tl.tensor | None",
    config: tl.constexpr,
) -> None:
    """One program takes one slab of its rows at a time. Only a wider row is read twice."""
    SLAB: tl.constexpr = config.pieces * config.columns
    rows = tl.program_id(0).to(tl.int64) * config.rows + tl.arange(0, config.rows)
    inputs = x, x_strides, residual, residual_strides
    normalized = x if sum_out is None else sum_out
    wait_then_launch_dependents(config.wait)
    if eps_tensor is not None:
        eps = tl.load(eps_tensor)

    # The rows' statistic.
    h = _load_slab(inputs, sum_out, rows, 0, shape, config, True)
    squares = h[0] * h[0]
    for i in tl.static_range(1, config.pieces):
        squares = tl.fma(h[i], h[i], squares)
    for start in range(SLAB, config.hidden, SLAB):
        more = _load_slab(inputs, sum_out, rows, start, shape, config, True)
        for i in tl.static_range(config.pieces):
            squares = tl.fma(more[i], more[i], squares)
    sums = _pairwise_row_sums(squares, config) if config.layout_independent else tl.sum(squares, 1)
    rstd = rsqrt(sums * (1.0 / config.hidden) + eps)
    tl.store(rstd_out + rows, rstd, rows < shape[0])

    # Their results.
    for start in range(0, config.hidden, SLAB):
        if config.hidden > SLAB:
            h = _load_slab(inputs, sum_out, rows, start, shape, config, False)
        gamma: tl.tuple = ()
        for i in tl.static_range(config.pieces):
            gamma += (load_gamma(weight, start + piece_columns(i, config), config),)
        for i in tl.static_range(config.pieces):
            xhat = rounded_if_asked(h[i] * rstd[:, None], normalized, config)
            store_tile(y, xhat * gamma[i], rows, start + piece_columns(i, config), shape, config)

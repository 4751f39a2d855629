"""y = h * rstd * gamma, where h = x + residual as it is stored and rstd = rsqrt(mean(h²) + eps)."""

import triton
import triton.language as tl

from ..common.numbers import rsqrt
from .tiles import load_gamma, load_tile, rounded_if_asked, store_tile


@triton.jit
def _load_sum(
    inputs: tl.tuple,
    sum_out: "tl.tensor | None",
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> tl.tensor:
    x, x_strides, residual, residual_strides = inputs
    h = load_tile(x, x_strides, rows, columns, shape, config)
    if residual is not None:
        h += load_tile(residual, residual_strides, rows, columns, shape, config)
    if sum_out is not None:
        h = h.to(sum_out.dtype.element_ty).to(tl.float32)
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
    """One program takes one tile of rows. Only a row wider than the tile is read twice."""
    rows = tl.program_id(0).to(tl.int64) * config.rows + tl.arange(0, config.rows)
    slab = tl.arange(0, config.columns)
    inputs = x, x_strides, residual, residual_strides

    if eps_tensor is not None:
        eps = tl.load(eps_tensor)

    # The rows' statistic.
    h = _load_sum(inputs, sum_out, rows, slab, shape, config)
    if config.hidden <= config.columns:  # ahead of the sum's barrier, which hides this load
        gamma = load_gamma(weight, slab, config)
    squares = h * h
    for start in range(config.columns, config.hidden, config.columns):
        more = _load_sum(inputs, sum_out, rows, start + slab, shape, config)
        squares = tl.fma(more, more, squares)
    sums = _pairwise_row_sums(squares, config) if config.layout_independent else tl.sum(squares, 1)
    rstd = rsqrt(sums * (1.0 / config.hidden) + eps)
    tl.store(rstd_out + rows, rstd, rows < shape[0])

    # Their results.
    for start in range(0, config.hidden, config.columns):
        columns = start + slab
        if config.hidden > config.columns:
            h = _load_sum(inputs, sum_out, rows, columns, shape, config)
            gamma = load_gamma(weight, columns, config)
        xhat = rounded_if_asked(h * rstd[:, None], x if sum_out is None else sum_out, config)
        if sum_out is not None:
            store_tile(sum_out, h, rows, columns, shape, config)
        store_tile(y, xhat * gamma, rows, columns, shape, config)

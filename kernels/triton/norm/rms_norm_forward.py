"""y = h * rstd * gamma, where h = x + residual as it is stored and rstd = rsqrt(mean(h²) + eps)."""

import triton
import triton.language as tl

from .tiles import load_gamma, load_tile, rounded_if_asked, store_tile


@triton.jit
def _load_sum(
    inputs: tl.tuple,
    sum_out: "tl.tensor | None",
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    HIDDEN: tl.constexpr,
    LEVELS: tl.constexpr,
) -> tl.tensor:
    x, x_strides, residual, residual_strides = inputs
    h = load_tile(x, x_strides, rows, columns, shape, HIDDEN, LEVELS)
    if residual is not None:
        h += load_tile(residual, residual_strides, rows, columns, shape, HIDDEN, LEVELS)
    if sum_out is not None:
        h = h.to(sum_out.dtype.element_ty).to(tl.float32)
    return h


@triton.jit
def _pairwise_row_sums(values: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """`tl.sum` adds in an order that follows the tile's alignment. A pair has only one order."""
    for level in tl.static_range(1, COLUMNS.value.bit_length()):
        values = tl.sum(tl.reshape(values, ROWS, COLUMNS >> level, 2), 2)
    return tl.reshape(values, ROWS)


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
    HIDDEN: tl.constexpr,
    LEVELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    ROUND_BEFORE_WEIGHT: tl.constexpr,
    LAYOUT_INDEPENDENT: tl.constexpr,
) -> None:
    """One program takes ROWS rows. Only a row wider than COLUMNS is read twice."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slab = tl.arange(0, COLUMNS)
    inputs = x, x_strides, residual, residual_strides

    # The rows' statistic.
    h = _load_sum(inputs, sum_out, rows, slab, shape, HIDDEN, LEVELS)
    if HIDDEN <= COLUMNS:  # ahead of the sum's barrier, which hides this load
        gamma = load_gamma(weight, slab, HIDDEN, ZERO_CENTERED)
    squares = h * h
    for start in range(COLUMNS, HIDDEN, COLUMNS):
        more = _load_sum(inputs, sum_out, rows, start + slab, shape, HIDDEN, LEVELS)
        squares = tl.fma(more, more, squares)
    sums = _pairwise_row_sums(squares, ROWS, COLUMNS) if LAYOUT_INDEPENDENT else tl.sum(squares, 1)
    rstd = tl.rsqrt(sums * (1.0 / HIDDEN) + eps)
    tl.store(rstd_out + rows, rstd, rows < shape[0])

    # Their results.
    for start in range(0, HIDDEN, COLUMNS):
        columns = start + slab
        if HIDDEN > COLUMNS:
            h = _load_sum(inputs, sum_out, rows, columns, shape, HIDDEN, LEVELS)
            gamma = load_gamma(weight, columns, HIDDEN, ZERO_CENTERED)
        xhat = rounded_if_asked(
            h * rstd[:, None], x if sum_out is None else sum_out, ROUND_BEFORE_WEIGHT
        )
        if sum_out is not None:
            store_tile(sum_out, h, rows, columns, shape, HIDDEN)
        store_tile(y, xhat * gamma, rows, columns, shape, HIDDEN)

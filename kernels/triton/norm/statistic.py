"""The first half of a forward kernel: h, and each row's rstd.

h is x + residual as it is stored, or x * activation(gate). `inputs` is x and that second tensor,
each followed by its strides.
"""

import triton
import triton.language as tl

from ..common.numbers import rsqrt
from .formulas import activation_of
from .tiles import load_packed, piece_columns, store_tile


@triton.jit
def load_slab(
    inputs: tl.tuple,
    sum_out: "tl.tensor | None",
    rows: tl.tensor,
    start: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
    IS_FIRST_READ: tl.constexpr,
) -> tl.tuple:
    """The pieces of h from column `start` on. The first read of them stores the sum."""
    x, x_strides, second, second_strides = inputs
    xs: tl.tuple = ()
    seconds: tl.tuple = ()
    h: tl.tuple = ()
    for i in tl.static_range(config.pieces):
        columns = start + piece_columns(i, config)
        xs += (load_packed(x, x_strides, rows, columns, shape, config),)
        if second is not None:
            seconds += (load_packed(second, second_strides, rows, columns, shape, config),)
    for i in tl.static_range(config.pieces):
        piece = xs[i].to(tl.float32)
        if config.gates_first:
            piece *= activation_of(seconds[i].to(tl.float32), config)[0]
        elif second is not None:
            piece += seconds[i].to(tl.float32)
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
def row_statistic(
    inputs: tl.tuple,
    sum_out: "tl.tensor | None",
    rows: tl.tensor,
    shape: tl.tuple,
    eps: tl.tensor,
    config: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """The first slab of h, which is the whole of most rows, and rstd."""
    SLAB: tl.constexpr = config.pieces * config.columns
    h = load_slab(inputs, sum_out, rows, 0, shape, config, True)
    squares = h[0] * h[0]
    for i in tl.static_range(1, config.pieces):
        squares = tl.fma(h[i], h[i], squares)
    for start in range(SLAB, config.hidden, SLAB):
        more = load_slab(inputs, sum_out, rows, start, shape, config, True)
        for i in tl.static_range(config.pieces):
            squares = tl.fma(more[i], more[i], squares)
    sums = _pairwise_row_sums(squares, config) if config.layout_independent else tl.sum(squares, 1)
    return h, rsqrt(sums * (1.0 / config.hidden) + eps)

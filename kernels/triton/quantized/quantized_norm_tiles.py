"""The copies whose scales depend on other rows.

Those are the columnwise copy of a block recipe, and both copies of current scaling. The kernel
makes y again from h and rstd, so y is never stored.
"""

import triton
import triton.language as tl

from ..common.dependent_launch import wait_for_previous_kernel
from ..common.numbers import value_of
from ..norm.tiles import load_rstd, load_tile, store_tile
from .cast import output_of, to_fp8
from .scales import block_amax, scale_for, store_block_scales
from .tile import own_tile, store_transposed


@triton.jit
def _gamma_for_each_row(
    weight: "tl.tensor | None", columns: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Triton 3.6 would load a single row again, element by element, for the transposed copy."""
    gamma = 1.0
    if weight is not None:
        at = columns[None, :] + tl.zeros((config.rows, 1), tl.int32)
        gamma = tl.load(weight + at, at < config.hidden, 0.0).to(tl.float32)
        if config.zero_centered_gamma:
            gamma += 1.0
    return gamma


@triton.jit
def quantized_norm_tiles(
    x: tl.tensor,
    x_strides: tl.tuple,
    weight: "tl.tensor | None",
    rstds: tl.tensor,
    amax: "tl.tensor | None",
    data: "tl.tensor | None",
    columnwise_data: "tl.tensor | None",
    scale_inv: tl.tensor,
    shape: tl.tuple,
    rows: tl.tensor,
    amax_epsilon: tl.tensor,
    largest_scale: tl.tensor,
    config: tl.constexpr,
) -> None:
    """With a block recipe, a tile is one block high."""
    down, own_rows, columns = own_tile(config)
    wait_for_previous_kernel(config.wait)
    limits = value_of(amax_epsilon), largest_scale
    h = load_tile(x, x_strides, own_rows, columns, shape, config)
    rstd = load_rstd(rstds, own_rows, shape)
    y = output_of(h, rstd, _gamma_for_each_row(weight, columns, config), config)

    if config.span:
        tl.static_assert(config.rows == config.span)
        factors, inverses = scale_for(block_amax(y, 0), limits, config)
        store_block_scales(scale_inv, inverses, columns, down, config.hidden, rows, True, config)
        scaled = y * factors[None, :]
    else:
        factor, inverse = scale_for(tl.load(amax), limits, config)
        tl.store(scale_inv, inverse, tl.program_id(0) == 0)
        scaled = y * factor

    cast = to_fp8(scaled, columnwise_data if data is None else data)
    if data is not None:
        store_tile(data, cast, own_rows, columns, shape, config)
    if config.mxfp8:
        store_tile(columnwise_data, cast, own_rows, columns, shape, config)
    elif columnwise_data is not None:
        store_transposed(columnwise_data, cast, own_rows, columns, rows, config)

"""The norm's forward, with all of a recipe that one row allows in place of the store of y.

That is the rowwise copy of delayed scaling or of a block recipe, and the amax of a per-tensor
recipe. A row has the same tile as in `rms_norm_forward`, and so the same bits.
"""

import triton
import triton.language as tl

from ..common.dependent_launch import launch_dependents
from ..common.numbers import value_of
from ..norm.statistic import load_slab, row_statistic
from ..norm.tiles import load_gamma, piece_columns, store_tile
from .cast import output_of, to_fp8
from .scales import block_amax, scale_for, store_block_scales


@triton.jit
def _scaled_in_blocks(
    y: tl.tensor,
    scale_inv: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    shape: tl.tuple,
    limits: tl.tuple,
    config: tl.constexpr,
) -> tl.tensor:
    """Stores the scales of one piece, and returns the piece times its factors."""
    BLOCKS: tl.constexpr = (config.columns + config.span - 1) // config.span
    blocks = tl.reshape(y, config.rows, BLOCKS, config.columns // BLOCKS)
    factors, inverses = scale_for(block_amax(blocks, 2), limits, config)
    index = (first_column // config.span + tl.arange(0, BLOCKS))[None, :]
    store_block_scales(
        scale_inv, inverses, rows[:, None], index, shape[0], config.hidden, False, config
    )
    return tl.reshape(blocks * factors[:, :, None], config.rows, config.columns)


@triton.jit
def quantized_norm_rows(
    x: tl.tensor,
    x_strides: tl.tuple,
    residual: "tl.tensor | None",
    residual_strides: "tl.tuple | None",
    weight: "tl.tensor | None",
    scale: "tl.tensor | None",
    amax: "tl.tensor | None",
    data: "tl.tensor | None",
    scale_inv: "tl.tensor | None",
    rstd_out: tl.tensor,
    sum_out: "tl.tensor | None",
    shape: tl.tuple,
    eps: tl.tensor,
    amax_epsilon: tl.tensor,
    largest_scale: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Rows past the end read as zeros, and pad the scales."""
    SLAB: tl.constexpr = config.pieces * config.columns
    rows = tl.program_id(0).to(tl.int64) * config.rows + tl.arange(0, config.rows)
    inputs = x, x_strides, residual, residual_strides
    limits = value_of(amax_epsilon), largest_scale
    launch_dependents(config.launches_dependents)
    eps = value_of(eps)
    if amax is not None:
        # Floats that are not negative are ordered like their bits.
        amax_bits = amax.to(tl.pointer_type(tl.int32))
        earlier = tl.load(amax_bits, volatile=True)
    if scale is not None:
        factor = tl.load(scale)
        tl.store(scale_inv, tl.div_rn(1.0, factor), tl.program_id(0) == 0)

    h, rstd = row_statistic(inputs, sum_out, rows, shape, eps, config)
    tl.store(rstd_out + rows, rstd, rows < shape[0])

    if data is not None or amax is not None:
        # A store of no rows is there only to give the tile the layout that the norm's has.
        written = (shape[0] if config.writes_rowwise else tl.minimum(shape[0], 0),)
        largest = tl.zeros([config.rows, config.columns], tl.float32)
        for start in range(0, config.hidden, SLAB):
            if config.hidden > SLAB:
                h = load_slab(inputs, sum_out, rows, start, shape, config, False)
            gamma: tl.tuple = ()
            for i in tl.static_range(config.pieces):
                gamma += (load_gamma(weight, start + piece_columns(i, config), config),)
            for i in tl.static_range(config.pieces):
                y = output_of(h[i], rstd[:, None], gamma[i], config)
                if config.span and config.writes_rowwise:
                    first = start + i * config.columns
                    y = _scaled_in_blocks(y, scale_inv, rows, first, shape, limits, config)
                elif amax is not None:
                    largest = tl.maximum(largest, tl.abs(y))  # which passes over NaN
                    if scale is not None:
                        y *= factor
                if data is not None:
                    columns = start + piece_columns(i, config)
                    store_tile(data, to_fp8(y, data), rows, columns, written, config)

        if amax is not None:
            # It only ever rises, so most programs need not queue for its one address.
            bits = tl.max(largest.to(tl.int32, bitcast=True))
            tl.atomic_max(amax_bits, bits, bits > earlier, sem="relaxed")
        elif config.mxfp8 and config.writes_rowwise and SLAB < 128:
            # The tile ends before the padding of its scales does.
            for block in tl.static_range(SLAB // 32, 4):
                zeros = tl.zeros([config.rows], tl.uint8)
                store_block_scales(
                    scale_inv, zeros, rows, block, shape[0], config.hidden, False, config
                )

"""How each recipe makes a scale from the largest magnitude (the amax), and where it stores it.

`config.span` values share a scale: 128, 32 for MXFP8, or 0 for the whole tensor. They lie along a
line, which is a row in the rowwise copy and a column in the other.
"""

import triton
import triton.language as tl

_ONE = tl.constexpr(0x3F800000)
_EXPONENT_MASK = tl.constexpr(0x7F800000)  # and the bits of infinity
_HALF_OF_SMALLEST_NORMAL = tl.constexpr(0x00400000)


@triton.jit
def _larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def block_amax(y: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """NaN wins, so that a block that holds one gets the recipe's scale for NaN."""
    return tl.reduce(tl.abs(y), AXIS, _larger_or_nan)


@triton.jit
def _bits(value: tl.tensor) -> tl.tensor:
    return tl.cast(value, tl.float32).to(tl.uint32, bitcast=True)


@triton.jit
def _inverse_power_of_two(bits: tl.tensor) -> tl.tensor:
    """1 / 2^k from the bits of 2^k. That of 2^127 is subnormal."""
    return tl.maximum(2 * _ONE - bits, _HALF_OF_SMALLEST_NORMAL).to(tl.float32, bitcast=True)


@triton.jit
def scale_for(
    amax: tl.tensor, limits: tl.tuple, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The factor, and its inverse as it is stored."""
    amax_epsilon, largest_scale = limits
    if config.mxfp8:
        # The stored byte is the biased exponent of amax / largest, rounded up.
        ratio = _bits(amax * (1.0 / config.largest_fp8))
        exponent = tl.minimum((ratio + 0x7FFFFF) >> 23, 254)
        exponent = tl.where(ratio <= _HALF_OF_SMALLEST_NORMAL, 0, exponent)
        factor = tl.where(amax != amax, amax, _inverse_power_of_two(exponent << 23))
        inverse = tl.where(amax != amax, 255, exponent).to(tl.uint8)
    else:
        # The factor is largest / amax, or 1 where that says nothing.
        largest = tl.full(amax.shape, config.largest_fp8, tl.float32)
        amax = _larger_or_nan(amax, amax_epsilon)
        is_usable = (amax > 0) & (_bits(amax) < _EXPONENT_MASK)
        if config.power_of_two_scales:
            # The difference of two floats' bits has their quotient's exponent, so nothing divides.
            bits = _bits(largest) + _ONE - _bits(amax)
            bits = tl.where(bits >= _EXPONENT_MASK, _bits(largest_scale), bits)
            bits = tl.where(is_usable, bits & _EXPONENT_MASK, _ONE)
            factor, inverse = bits.to(tl.float32, bitcast=True), _inverse_power_of_two(bits)
        else:
            factor = tl.div_rn(largest, tl.where(is_usable, amax, largest))
            factor = tl.where(_bits(factor) == _EXPONENT_MASK, largest_scale, factor)
            inverse = tl.div_rn(1.0, factor)
    return factor, inverse


@triton.jit
def store_block_scales(
    array: tl.tensor,
    values: tl.tensor,
    line: tl.tensor,
    block: tl.tensor,
    lines: "tl.tensor | int",
    length: "tl.tensor | int",
    LINES_ARE_COLUMNS: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """For `lines` lines of `length` values. The padding gets 0, and what lies beyond it nothing."""
    LINE_MULTIPLE: tl.constexpr = 128 if config.mxfp8 else 4
    padded_lines = (lines + LINE_MULTIPLE - 1) & -LINE_MULTIPLE
    padded_blocks = ((length + 127) >> 7) * (128 // config.span)
    if config.swizzled_scales:
        tile = (line >> 7).to(tl.int64) * (padded_blocks >> 2) + (block >> 2)
        offset = tile * 512 + (line & 31) * 16 + (line >> 5 & 3) * 4 + (block & 3)
    elif config.mxfp8 and not LINES_ARE_COLUMNS:
        offset = line * padded_blocks + block
    else:
        offset = block * padded_lines + line
    values = tl.where((line < lines) & (block * config.span < length), values, 0)
    tl.store(array + offset, values, (line < padded_lines) & (block < padded_blocks))

"""What the MTP loss's forward and backward share."""

import triton
import triton.language as tl

from ..common.numbers import value_of


@triton.jit
def is_malformed(count: tl.tensor) -> tl.tensor:
    """A count is an integer or a sum of weights. -1 or NaN stands for malformed boundaries."""
    return count != count if count.dtype.is_floating() else count < 0


@triton.jit
def divisor_of(count: tl.tensor) -> tl.tensor:
    """With a count of 0 there is nothing to divide."""
    divisor = tl.where(count == 0, 1.0, count.to(tl.float32))
    return tl.where(is_malformed(count), float("nan"), divisor)


@triton.jit
def weighted(value: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """A masked token counts for nothing, even if its value is NaN."""
    return tl.where(weight != 0, value * weight.to(tl.float32), 0.0)


@triton.jit
def factor_with(main_count: "tl.tensor | None", factor: tl.tensor) -> tl.tensor:
    """In per-token mode the loss is multiplied by the main loss's token count."""
    factor = value_of(factor)
    if main_count is not None:
        factor *= tl.load(main_count).to(tl.float32)
    return factor

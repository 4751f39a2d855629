"""What the MTP loss's forward and backward share."""

import triton
import triton.language as tl

from ..common.numbers import at_least_one


@triton.jit
def divisor_of(count: tl.tensor) -> tl.tensor:
    """A negative count stands for malformed document boundaries."""
    return tl.where(count < 0, float("nan"), at_least_one(count))


@triton.jit
def factor_with(main_count: "tl.tensor | None", factor: tl.tensor) -> tl.tensor:
    """In per-token mode the loss is multiplied by the main loss's token count."""
    if main_count is not None:
        factor *= tl.load(main_count).to(tl.float32)
    return factor

"""Small helpers on single numbers."""

import triton
import triton.language as tl


@triton.jit
def at_least_one(count: tl.tensor) -> tl.tensor:
    """A count as a denominator. Where it is zero so is the numerator, and so the quotient."""
    return tl.maximum(count, 1).to(tl.float32)

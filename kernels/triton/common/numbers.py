"""Small helpers on single numbers."""

import triton
import triton.language as tl


@triton.jit
def value_of(number: tl.tensor) -> tl.tensor:
    """Of a float argument. One that changes from one compiled step to the next lies in device
    memory, so a dependent launch reads it only after its wait."""
    if number.dtype.is_ptr():
        number = tl.load(number).to(tl.float32)
    return number


@triton.jit
def at_least_one(count: tl.tensor) -> tl.tensor:
    """A count as a denominator. Where it is zero so is the numerator, and so the quotient."""
    return tl.maximum(count, 1).to(tl.float32)


@triton.jit
def approximately(INSTRUCTION: tl.constexpr, value: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION, "=r,r", [value], tl.float32, True, 1)


@triton.jit
def rsqrt(value: tl.tensor) -> tl.tensor:
    """As CUDA's `rsqrtf`. `tl.rsqrt` takes a subnormal number for zero, and gives infinity."""
    return approximately("rsqrt.approx.f32 $0, $1;", value)

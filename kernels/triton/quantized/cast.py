"""From a tile of the norm's input to the values that a recipe casts."""

import triton
import triton.language as tl

from ..norm.formulas import rounded_if_asked


@triton.jit
def output_of(xhat: tl.tensor, gamma: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The norm's output in fp32, rounded as its own kernel would store it."""
    y = rounded_if_asked(xhat, config) * gamma
    if config.output_is_bf16:
        y = y.to(tl.bfloat16).to(tl.float32)
    elif config.output_is_f16:
        y = y.to(tl.float16).to(tl.float32)
    return y

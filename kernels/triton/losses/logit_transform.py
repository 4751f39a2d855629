"""What the loss sees of a logit x: z = x * scale, and then cap * tanh(z / cap).

z rises with x, so the kernels find the largest logit and the argmax on x itself.
"""

import triton
import triton.language as tl

from ..common.numbers import approximately, value_of


@triton.jit
def tanh_of(a: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope, within a few roundings of fp32. `tanh.approx` errs by 2^-11.

    The slope does not come from 1 - value², which cancels.
    """
    decay = approximately("ex2.approx.ftz.f32 $0, $1;", tl.abs(a) * -2.885390082)
    larger = approximately("rcp.approx.ftz.f32 $0, $1;", 1.0 + decay)
    lesser = decay * larger
    far = tl.fma(lesser, -2.0, 1.0)

    # Near 0 that cancels too. This is the minimax polynomial up to 0.55.
    square = a * a
    series = tl.fma(square, 0.0164587591, -0.0526841432)
    series = tl.fma(square, series, 0.133209422)
    series = tl.fma(square, series, -0.333329588)
    near = tl.fma(a, square * series, a)
    return tl.where(tl.abs(a) < 0.55, near, tl.where(a < 0, -far, far)), 4.0 * lesser * larger


@triton.jit
def transform_of(logit_scale: tl.tensor, softcap: tl.tensor, config: tl.constexpr) -> tl.tuple:
    """The scale, the cap and their quotient."""
    scale = value_of(logit_scale) if config.scales else tl.full([], 1.0, tl.float32)
    cap = value_of(softcap)
    return scale, cap, tl.div_rn(scale, cap) if config.caps else scale


@triton.jit
def z_of(x: tl.tensor, transform: tl.tuple, config: tl.constexpr) -> tl.tensor:
    if config.caps:
        x = transform[1] * tanh_of(x * transform[2])[0]
    elif config.scales:
        x *= transform[0]
    return x


@triton.jit
def slope_of_cap(x: tl.tensor, transform: tl.tuple) -> tl.tensor:
    """dz / dx is this times the scale."""
    return tanh_of(x * transform[2])[1]

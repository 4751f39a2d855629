"""The gate's activation, and the roundings on the way. All kernels use these, and so agree."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..common.numbers import approximately


@triton.jit
def activation_of(gate: tl.tensor, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """SiLU or the sigmoid, and its derivative.

    sigmoid(g) and 1 - sigmoid(g) both come from exp(-|g|), so nothing overflows or cancels.
    """
    if config.precise_gate:
        decay = libdevice.exp(-tl.abs(gate))
    else:
        decay = approximately("ex2.approx.ftz.f32 $0, $1;", tl.abs(gate) * -1.44269504)
    larger = approximately("rcp.approx.ftz.f32 $0, $1;", 1.0 + decay)
    if config.precise_gate:
        larger = tl.fma(larger, tl.fma(-1.0 - decay, larger, 1.0), larger)
    lesser = decay * larger
    value, slope = tl.where(gate < 0, lesser, larger), larger * lesser
    if config.silu:
        value, slope = gate * value, tl.fma(gate, slope, value)
    return value, slope


@triton.jit
def rounded_if_asked(values: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """To the dtype in which `rounding` has the weight meet xhat."""
    if config.rounds_to_bf16:
        values = values.to(tl.bfloat16).to(tl.float32)
    elif config.rounds_to_fp16:
        values = values.to(tl.float16).to(tl.float32)
    return values


@triton.jit
def rounded_xhat(h: tl.tensor, rstd: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """xhat = h * rstd, as the weight meets it."""
    if config.rounds_rstd:
        rstd = rounded_if_asked(rstd, config)
    return rounded_if_asked(h * rstd, config)

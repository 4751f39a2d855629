"""From a tile of the norm's input to its FP8 bytes."""

import triton
import triton.language as tl

from ..norm.formulas import rounded_xhat

# Triton's own casts would not do. On sm_89 it goes to FP8 by way of fp16, which rounds twice, and
# it rounds to bf16 one value at a time.
_FOUR_TO_FP8 = (
    "{ .reg .b16 low, high; cvt.rn.satfinite.TYPEx2.f32 low, $2, $1;"
    " cvt.rn.satfinite.TYPEx2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"
)
_TO_E4M3 = tl.constexpr(_FOUR_TO_FP8.replace("TYPE", "e4m3"))
_TO_E5M2 = tl.constexpr(_FOUR_TO_FP8.replace("TYPE", "e5m2"))
_ROUND_TWO_TO_BF16 = tl.constexpr(
    "{ .reg .b32 pair; cvt.rn.bf16x2.f32 pair, $3, $2;"
    " shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }"
)


@triton.jit
def output_of(h: tl.tensor, rstd: tl.tensor, gamma: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The norm's output in fp32, rounded as its own kernel would store it."""
    y = rounded_xhat(h, rstd, config) * gamma
    if config.output_is_bf16:
        y = tl.inline_asm_elementwise(_ROUND_TWO_TO_BF16, "=r,=r,r,r", [y], tl.float32, True, 2)
    elif config.output_is_f16:
        y = y.to(tl.float16).to(tl.float32)
    return y


@triton.jit
def to_fp8(values: tl.tensor, data: tl.tensor) -> tl.tensor:
    """To the dtype that `data` points to. It rounds to nearest even and saturates."""
    ASM: tl.constexpr = _TO_E4M3 if data.dtype.element_ty == tl.float8e4nv else _TO_E5M2
    cast = tl.inline_asm_elementwise(ASM, "=r,r,r,r,r", [values], tl.uint8, True, 4)
    return cast.to(data.dtype.element_ty, bitcast=True)

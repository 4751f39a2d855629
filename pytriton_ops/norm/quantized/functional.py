"""The public function of the quantised norm."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pytriton_ops.norm.autograd import stores_sum
from pytriton_ops.norm.operators import ROUND_BEFORE_WEIGHT
from pytriton_ops.norm.problem import Options, Rounding
from pytriton_ops.norm.quantized import plan, torch_backend
from pytriton_ops.norm.quantized.problem import PER_TENSOR, QuantizedProblem, Recipe, Scaling
from pytriton_ops.runtime import groups, watchers
from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import check_is_tensor
from pytriton_ops.runtime.floats import checked_float
from pytriton_ops.runtime.operator import Operator
from pytriton_ops.runtime.problem import arithmetic_dtype
from pytriton_ops.runtime.schema import Entry

forward = Operator(
    QuantizedProblem,
    Entry(
        "quantized_rms_norm",
        """x residual weight scale amax eps eps_tensor amax_epsilon scaling fp8_dtype rowwise
        columnwise amax_group power_of_two_scales swizzled_scales zero_centered_gamma
        round_before_weight out_dtype residual_dtype backend rounding amax_epsilon_tensor""",
        without=["sm_margin", "layout_independent", "group_size", "activation", "gate_first"],
    ),
    results=7,
    plan=plan.forward,
    in_torch=torch_backend.forward,
    mutates={"amax": "Tensor(a!)?"},
    retired={"round_before_weight": ROUND_BEFORE_WEIGHT},
)


class QuantizedNorm(NamedTuple):
    """What `quantized_rms_norm` returns. A field that the call did not ask for is None.

    With M rows of H values, and up(n, k) for n rounded up to a multiple of k:

    | scaling | scale_inv | columnwise_data | columnwise_scale_inv |
    |---|---|---|---|
    | delayed, current | fp32 [1] | [H, M] | the same tensor |
    | block | fp32 [ceil(H/128), up(M, 4)] | [H, M] | fp32 [ceil(M/128), up(H, 4)] |
    | mxfp8 | uint8 [up(M, 128), up(H/32, 4)] | like x | uint8 [up(M/32, 4), up(H, 128)] |
    """

    data: Tensor | None  # of x's shape, in `fp8_dtype`
    scale_inv: Tensor | None  # a per-tensor scale is here even without the rowwise copy
    columnwise_data: Tensor | None
    columnwise_scale_inv: Tensor | None
    rstd: Tensor  # for `rms_norm_backward`
    residual: Tensor | None  # x + residual
    amax: Tensor | None  # fp32 [1]: what current scaling measured, over the whole group


class _SumOf(torch.autograd.Function):
    """Gives the sum that the kernel has stored the derivative of x + residual."""

    @staticmethod
    def forward(ctx: Any, summed: Tensor, *_terms: Tensor | None) -> Tensor:
        return summed.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, *[gradient if is_needed else None for is_needed in ctx.needs_input_grad[1:]]


def quantized_rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    scaling: Scaling,
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
    rowwise: bool = True,
    columnwise: bool = False,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    amax_group: "dist.ProcessGroup | None" = None,
    amax_epsilon: float = 0.0,
    power_of_two_scales: bool | None = None,
    swizzled_scales: bool = False,
    zero_centered_gamma: bool = False,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    backend: Backend | None = None,
) -> QuantizedNorm:
    """y = rms_norm(x + residual) as FP8, such that y ≈ data * scale_inv.

    The layouts, defaults and roundings are Transformer Engine's. The FP8 results are outside
    autograd, and `rms_norm_backward` is their backward. The sum is differentiable, as any sum is.

    Args:
        scaling: "delayed" multiplies by `scale`. "current" makes one scale from y's largest
            magnitude, "block" one for every 128 values, and "mxfp8" a power of two for every 32.
        fp8_dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        rowwise: Write the copy that a linear layer's forward takes.
        columnwise: Write the copy that its weight gradient takes, whose blocks run down columns.
        residual: Added to x first, as in `add_rms_norm`.
        scale: For "delayed": one fp32 value.
        amax: For "delayed": one fp32 value, which is raised in place to y's largest magnitude.
        amax_group: For "current": the largest magnitude is taken over these ranks.
        amax_epsilon: For "current" and "block": a floor under the largest magnitude.
        power_of_two_scales: For "current" and "block": round scales down to powers of two. By
            default that is done for "block" only.
        swizzled_scales: For "mxfp8": store the scales in the order that matrix products read.
        out_dtype: y is rounded to this before it is quantised; by default x's dtype. "delayed"
            ignores it and casts the fp32 result.

    The other arguments are those of `add_rms_norm`.
    """
    check_is_tensor("x", x)
    groups.check_group("amax_group", amax_group)
    recipe = Recipe(
        scaling=scaling,
        fp8_dtype=fp8_dtype,
        rowwise=rowwise,
        columnwise=columnwise,
        amax_group=groups.name_of(amax_group),
        power_of_two_scales=power_of_two_scales,
        swizzled_scales=swizzled_scales,
    )
    options = Options(
        zero_centered_gamma=zero_centered_gamma,
        out_dtype=out_dtype,
        residual_dtype=residual_dtype,
        backend=backend,
        rounding=rounding,
    )
    number = checked_float("eps", eps, x, 0)
    floor = checked_float("amax_epsilon", amax_epsilon, x, 0, zero_is_off=True)
    if isinstance(floor, Tensor):  # a bad one is NaN, which the scales alone would not show
        number = floor.where(floor.isnan(), number)
    with torch.no_grad():
        data, scale_inv, columnwise_data, columnwise_scale_inv, rstd, summed, measured = forward(
            x, residual, weight, scale, amax, number, floor, recipe, options
        )
    # The registered operator gives an empty tensor in place of None.
    is_per_tensor = scaling in PER_TENSOR
    return QuantizedNorm(
        data if rowwise else None,
        scale_inv if rowwise or is_per_tensor else None,
        columnwise_data if columnwise else None,
        (scale_inv if is_per_tensor else columnwise_scale_inv) if columnwise else None,
        rstd,
        _differentiable(summed, x, residual) if stores_sum(x, residual, options) else None,
        measured if scaling == "current" else None,
    )


def _differentiable(summed: Tensor, x: Tensor, residual: Tensor | None) -> Tensor:
    if not torch.is_grad_enabled():
        return summed
    if not (watchers.unsupported_transform() or watchers.is_tracing()):
        return _SumOf.apply(summed, x, residual)
    is_needed = x.requires_grad or (residual is not None and residual.requires_grad)
    if not is_needed and torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
        return summed  # any other recording may later be given inputs that need gradients
    # A recorded graph keeps no autograd function, so it gets the addition itself.
    wide = x.to(arithmetic_dtype(summed.dtype))
    return (wide if residual is None else wide + residual).to(summed.dtype)

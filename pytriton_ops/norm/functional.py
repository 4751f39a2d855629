"""The public RMSNorm functions."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pytriton_ops.norm import operators, subclasses
from pytriton_ops.norm.autograd import RMSNormFunction, stores_sum
from pytriton_ops.norm.problem import Options, Rounding, Wanted, check_eps, check_options
from pytriton_ops.runtime import torch_private, watchers
from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import check_is_tensor, check_number
from pytriton_ops.runtime.gradient_sink import GradientSink, Into, buffer_of, check_into
from pytriton_ops.runtime.live_tensors import pin_address
from pytriton_ops.runtime.symbolic import is_symbolic

_apply_directly = torch_private.direct_apply(RMSNormFunction)
_is_plain, _run = operators.forward.is_plain, operators.forward.run


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered_gamma: bool = False,
    group_size: int | None = None,
    rounding: Rounding = "once",
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    weight_grad_into: Tensor | GradientSink | None = None,
    sm_margin: int = 0,
    backend: Backend | None = None,
) -> Tensor:
    """y = x / sqrt(mean(x²) + eps) * weight, computed in fp32 and rounded once.

    Args:
        x: The mean runs over as many of its last dimensions as the weight has, or over the last.
        weight: Its dtype need not be that of x.
        eps: 0 or more.
        zero_centered_gamma: Multiply by 1 + weight, with the sum taken in fp32.
        group_size: The mean runs over each run of this many columns, and the weight still spans
            them all. With a [heads, d] weight, `group_size=d` gives each head a norm of its own.
        rounding: Where to round on the way, in order to match a model's own code. "before_weight"
            rounds x * rstd to x's dtype, as Llama does, and "to_weight_dtype" to the weight's, as
            T5 does. "rstd" rounds rstd too to x's dtype, as DeepSeek V4 does.
        round_before_weight: Short for `rounding="before_weight"`.
        out_dtype: By default that of x. Autocast does not change it.
        weight_grad_into: An fp32 buffer or an `ExactSum`. Backward adds the weight's gradient to
            it, in place of `weight.grad`.
        sm_margin: How many SMs the backward leaves free for overlapped communication.
        backend: "cuda", "triton" or "torch". By default `PYTRITON_OPS_BACKEND`, else the best.
    """
    options = Options(
        zero_centered_gamma=zero_centered_gamma,
        round_before_weight=round_before_weight,
        out_dtype=out_dtype,
        sm_margin=sm_margin,
        backend=backend,
        rounding=rounding,
        group_size=group_size,
    )
    return normalize(x, None, weight, weight_grad_into, eps, options, False)


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual_dtype: torch.dtype | None = None,
    zero_centered_gamma: bool = False,
    group_size: int | None = None,
    rounding: Rounding = "once",
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    weight_grad_into: Tensor | GradientSink | None = None,
    sm_margin: int = 0,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (rms_norm(x + residual), x + residual). The sum is normalised as it is stored.

    The gradients of both results are folded into one backward pass. With `residual=None` this is
    Megatron's form, (rms_norm(x), x), and the second result shares x's memory.

    Args:
        residual_dtype: The dtype of the sum; by default that of `x + residual`.

    The other arguments are those of `rms_norm`.
    """
    options = Options(
        zero_centered_gamma=zero_centered_gamma,
        round_before_weight=round_before_weight,
        out_dtype=out_dtype,
        residual_dtype=residual_dtype,
        sm_margin=sm_margin,
        backend=backend,
        rounding=rounding,
        group_size=group_size,
    )
    return normalize(x, residual, weight, weight_grad_into, eps, options, True)


@torch.no_grad()
def rms_norm_forward(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered_gamma: bool = False,
    group_size: int | None = None,
    rounding: Rounding = "once",
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    sm_margin: int = 0,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (y, rstd) outside autograd, where rstd = 1 / sqrt(mean(x²) + eps) for each row."""
    options = Options(
        zero_centered_gamma=zero_centered_gamma,
        round_before_weight=round_before_weight,
        out_dtype=out_dtype,
        sm_margin=sm_margin,
        backend=backend,
        rounding=rounding,
        group_size=group_size,
    )
    eps, eps_tensor = checked_eps(eps, x)
    return operators.forward(x, None, weight, None, eps, options, eps_tensor)[:2]


@torch.no_grad()
def rms_norm_backward(
    dy: Tensor,
    x: Tensor,
    rstd: Tensor,
    weight: Tensor | None = None,
    *,
    add: Tensor | None = None,
    zero_centered_gamma: bool = False,
    group_size: int | None = None,
    rounding: Rounding = "once",
    round_before_weight: bool = False,
    weight_grad_into: Tensor | GradientSink | None = None,
    sm_margin: int = 0,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns (dx, dweight) outside autograd, in the dtypes of x and the weight.

    With xhat = x * rstd and u = dy * weight:

        dx = rstd * (u - xhat * mean(u * xhat)) + add
        dweight = the sum over rows of dy * xhat

    dweight is None without a weight, and when it is added to `weight_grad_into`.
    """
    options = Options(
        zero_centered_gamma=zero_centered_gamma,
        round_before_weight=round_before_weight,
        sm_margin=sm_margin,
        backend=backend,
        rounding=rounding,
        group_size=group_size,
    )
    check_is_tensor("x", x)
    wanted = Wanted(x.dtype, None, weight is not None)
    if weight_grad_into is None:
        dx, _, dweight = operators.backward(dy, x, rstd, weight, add, wanted, 0.0, options)
        return dx, None if weight is None else dweight
    check_into(weight_grad_into, weight)
    buffer = buffer_of(weight_grad_into)
    return operators.backward_into(dy, x, rstd, weight, add, buffer, wanted, 0.0, options)[0], None


def check_settings(eps: float, **options: Any) -> None:
    """For a module's constructor, which should refuse what its first call would."""
    check_eps(eps)
    record = Options(**options)
    operators.forward.signature.named("options").check(record)
    check_options(record)


def normalize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    into: Into,
    eps: float,
    options: Options,
    returns_sum: bool,
) -> Any:
    """`add_rms_norm` if `returns_sum`, and otherwise `rms_norm`."""
    if (
        is_dynamo_compiling()
        or not _is_plain(x, residual, weight, None, eps, options, None)
        or not 0 <= eps < math.inf
    ):
        return _normalize_watched(x, residual, weight, into, eps, options, returns_sum)
    if into is not None:
        options = options_for(into, weight, options)
    # A function mode may want to see `apply` itself, as torchtitan's checker of shardings does.
    apply = RMSNormFunction.apply if torch_private.has_function_mode() else _apply_directly
    return apply(x, residual, weight, (_run, into, eps, options, returns_sum))


def _normalize_watched(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    into: Into,
    eps: float,
    options: Options,
    returns_sum: bool,
) -> Any:
    """The runtime's policy, with rules for sharded and ragged tensors, and for gradient sinks."""
    check_is_tensor("x", x)
    obstacle = watchers.transform_obstacle() or subclasses.obstacle(x, weight, options.group_size)
    if not obstacle and (rule := subclasses.rule_for(x, residual, weight)):
        return rule(
            partial(normalize, eps=eps, options=options, returns_sum=returns_sum),
            subclasses.Inputs(x, residual, weight, into, options.group_size, "residual"),
        )

    number, eps_tensor = checked_eps(eps, x)
    arguments = x, residual, weight, None, number, options, eps_tensor
    if obstacle:
        refuse_into(into, obstacle)
        y, _, summed = operators.forward.in_plain_operators(arguments, obstacle)
    else:
        operators.forward.signature.check_types(arguments)
        if into is not None:
            options = options_for(into, weight, options)
        if not watchers.is_tracing():
            settings = operators.forward, into, number, options, returns_sum
            return RMSNormFunction.apply(x, residual, weight, settings)
        buffer = pinned_buffer_of(into, weight)
        y, _, summed = operators.forward(x, residual, weight, buffer, number, options, eps_tensor)
    return (y, summed if stores_sum(x, residual, options) else x) if returns_sum else y


def checked_eps(eps: float, x: Tensor) -> tuple[float, Tensor | None]:
    check_number("eps", eps)
    if is_symbolic(eps):
        dtype = torch.promote_types(x.dtype, torch.float32)
        tensor = torch.ones((), dtype=dtype, device=x.device) * eps
        # An error would have to wait for the device.
        return 0.0, tensor.where((tensor >= 0) & (tensor < math.inf), math.nan)
    check_eps(eps)
    return float(eps), None


def options_for(into: Into, weight: Tensor | None, options: Options) -> Options:
    check_into(into, weight)
    if isinstance(into, GradientSink) and into.layout_independent:
        return options._replace(layout_independent=True)
    return options


def refuse_into(into: Into, obstacle: str) -> None:
    if into is not None:
        raise RuntimeError(
            f"weight_grad_into is given, but {obstacle}; expected an ordinary weight gradient"
        )


def pinned_buffer_of(into: Into, weight: Tensor | None) -> Tensor | None:
    """For a traced forward. Its backward tells by the weight whether a pass wants this gradient."""
    if (buffer := buffer_of(into)) is not None:
        pin_address(buffer)
        pin_address(weight)
    return buffer

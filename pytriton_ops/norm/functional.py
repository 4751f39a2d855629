"""The public RMSNorm functions."""

import torch
from torch import Tensor

from pytriton_ops.norm import operators
from pytriton_ops.norm.call import normalize
from pytriton_ops.norm.problem import Activation, Options, Rounding, Wanted
from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import check_is_tensor
from pytriton_ops.runtime.floats import checked_float
from pytriton_ops.runtime.gradient_sink import GradientSink, buffer_of, check_into


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered_gamma: bool = False,
    group_size: int | None = None,
    rounding: Rounding = "once",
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
        out_dtype: By default that of x. Autocast does not change it.
        weight_grad_into: An fp32 buffer or an `ExactSum`. Backward adds the weight's gradient to
            it, in place of `weight.grad`.
        sm_margin: How many SMs the backward leaves free for overlapped communication.
        backend: "cuda", "triton" or "torch". By default `PYTRITON_OPS_BACKEND`, else the best.
    """
    options = Options(
        zero_centered_gamma=zero_centered_gamma,
        out_dtype=out_dtype,
        sm_margin=sm_margin,
        backend=backend,
        rounding=rounding,
        group_size=group_size,
    )
    return normalize(x, None, None, weight, weight_grad_into, eps, options, False)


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
        out_dtype=out_dtype,
        residual_dtype=residual_dtype,
        sm_margin=sm_margin,
        backend=backend,
        rounding=rounding,
        group_size=group_size,
    )
    return normalize(x, residual, None, weight, weight_grad_into, eps, options, True)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = "silu",
    gate_first: bool = False,
    group_size: int | None = None,
    zero_centered_gamma: bool = False,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
    weight_grad_into: Tensor | GradientSink | None = None,
    sm_margin: int = 0,
    backend: Backend | None = None,
) -> Tensor:
    """y = rms_norm(x) * activation(gate), computed in fp32 and rounded once.

    Only x, the gate, the weight and rstd are saved for the backward pass.

    Args:
        gate: It has x's shape, and any dtype and strides. With None this is `rms_norm`.
        activation: "silu" or "sigmoid".
        gate_first: Compute rms_norm(x * activation(gate)), as Mamba2 does.
        rounding: As for `rms_norm`. "before_weight_and_gate" is "before_weight", and also rounds
            the product with the weight to the dtype that torch would give it, as Qwen3.5 does.

    The other arguments are those of `rms_norm`.
    """
    options = Options(
        zero_centered_gamma=zero_centered_gamma,
        out_dtype=out_dtype,
        sm_margin=sm_margin,
        backend=backend,
        rounding=rounding,
        group_size=group_size,
        activation=activation,
        gate_first=gate_first,
    )
    return normalize(x, None, gate, weight, weight_grad_into, eps, options, False)


@torch.no_grad()
def rms_norm_forward(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered_gamma: bool = False,
    group_size: int | None = None,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
    sm_margin: int = 0,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (y, rstd) outside autograd, where rstd = 1 / sqrt(mean(x²) + eps) for each row."""
    options = Options(
        zero_centered_gamma=zero_centered_gamma,
        out_dtype=out_dtype,
        sm_margin=sm_margin,
        backend=backend,
        rounding=rounding,
        group_size=group_size,
    )
    number = checked_float("eps", eps, x, 0)
    return operators.forward(x, None, None, weight, None, number, options)[:2]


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
        sm_margin=sm_margin,
        backend=backend,
        rounding=rounding,
        group_size=group_size,
    )
    check_is_tensor("x", x)
    wanted = Wanted(x.dtype, None, weight is not None)
    if weight_grad_into is not None:
        check_into(weight_grad_into, weight)
    buffer = buffer_of(weight_grad_into)
    dx, _, dweight = operators.backward(dy, x, None, rstd, weight, add, buffer, wanted, options)
    return dx, dweight if weight is not None and buffer is None else None

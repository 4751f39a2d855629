"""The public function for a norm with a gate."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pytriton_ops.norm import operators, subclasses
from pytriton_ops.norm.autograd import GatedRMSNormFunction
from pytriton_ops.norm.functional import (
    checked_eps,
    normalize,
    options_for,
    pinned_buffer_of,
    refuse_into,
)
from pytriton_ops.norm.problem import Activation, Gating, Options, Rounding
from pytriton_ops.runtime import torch_private, watchers
from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import check_is_tensor
from pytriton_ops.runtime.gradient_sink import GradientSink, Into

_apply_directly = torch_private.direct_apply(GatedRMSNormFunction)
_is_plain, _run = operators.gated_forward.is_plain, operators.gated_forward.run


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
    round_before_weight: bool = False,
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
        round_before_weight=round_before_weight,
        out_dtype=out_dtype,
        sm_margin=sm_margin,
        backend=backend,
        rounding=rounding,
        group_size=group_size,
    )
    gating = Gating(activation, gate_first)
    return normalize_gated(x, gate, weight, weight_grad_into, eps, gating, options)


def check_gating(gating: Gating) -> None:
    operators.gated_forward.signature.named("gating").check(gating)


def normalize_gated(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    into: Into,
    eps: float,
    gating: Gating,
    options: Options,
) -> Tensor:
    if gate is None:
        check_gating(gating)
        return normalize(x, None, weight, into, eps, options, False)
    if (
        is_dynamo_compiling()
        or not _is_plain(x, gate, weight, None, eps, gating, options, None)
        or not 0 <= eps < math.inf
    ):
        return _normalize_watched(x, gate, weight, into, eps, gating, options)
    if into is not None:
        options = options_for(into, weight, options)
    apply = GatedRMSNormFunction.apply if torch_private.has_function_mode() else _apply_directly
    return apply(x, gate, weight, (_run, into, eps, gating, options))


def _normalize_watched(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    into: Into,
    eps: float,
    gating: Gating,
    options: Options,
) -> Tensor:
    check_is_tensor("x", x)
    check_is_tensor("gate", gate)
    obstacle = watchers.transform_obstacle() or subclasses.obstacle(x, weight, options.group_size)
    if not obstacle and (rule := subclasses.rule_for(x, gate, weight)):
        return rule(
            partial(normalize_gated, eps=eps, gating=gating, options=options),
            subclasses.Inputs(x, gate, weight, into, options.group_size, "gate"),
        )

    number, eps_tensor = checked_eps(eps, x)
    arguments = x, gate, weight, None, number, gating, options, eps_tensor
    if obstacle:
        refuse_into(into, obstacle)
        return operators.gated_forward.in_plain_operators(arguments, obstacle)[0]
    operators.gated_forward.signature.check_types(arguments)
    if into is not None:
        options = options_for(into, weight, options)
    if not watchers.is_tracing():
        settings = operators.gated_forward, into, number, gating, options
        return GatedRMSNormFunction.apply(x, gate, weight, settings)
    buffer = pinned_buffer_of(into, weight)
    return operators.gated_forward(x, gate, weight, buffer, number, gating, options, eps_tensor)[0]

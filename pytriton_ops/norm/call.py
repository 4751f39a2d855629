"""The way from any of the norm's functions and modules to its forward."""

import math
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pytriton_ops.norm import operators, subclasses
from pytriton_ops.norm.autograd import RMSNormFunction, stores_sum
from pytriton_ops.norm.problem import Options
from pytriton_ops.runtime import torch_private, watchers
from pytriton_ops.runtime.checks import check_integer, check_is_tensor, check_number
from pytriton_ops.runtime.floats import check_float, checked_float
from pytriton_ops.runtime.gradient_sink import (
    GradientSink,
    Into,
    check_into,
    pinned_buffer_of,
    refuse_into,
)

_apply_directly = torch_private.direct_apply(RMSNormFunction)
_is_plain, _run = operators.forward.is_plain, operators.forward.run


def normalize(
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    into: Into,
    eps: float,
    options: Options,
    returns_sum: bool,
) -> Any:
    """y or, if `returns_sum`, (y, x + residual). A call with a gate has no sum."""
    if (
        is_dynamo_compiling()
        or not _is_plain(x, residual, gate, weight, None, eps, options)
        or not 0 <= eps < math.inf
    ):
        return _normalize_watched(x, residual, gate, weight, into, eps, options, returns_sum)
    if into is not None:
        options = _options_for(into, weight, options)
    # A function mode may want to see `apply` itself, as torchtitan's checker of shardings does.
    apply = RMSNormFunction.apply if torch_private.has_function_mode() else _apply_directly
    return apply(x, residual, gate, weight, (_run, into, eps, options, returns_sum))


def _normalize_watched(
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    into: Into,
    eps: float,
    options: Options,
    returns_sum: bool,
) -> Any:
    """The runtime's policy, with rules for sharded and ragged tensors, and for gradient sinks."""
    check_is_tensor("x", x)
    second_name, second = ("residual", residual) if gate is None else ("gate", gate)
    if second is not None:
        check_is_tensor(second_name, second)
    reason = watchers.unsupported_transform() or subclasses.why_unsupported(
        x, weight, options.group_size
    )
    if not reason and (rule := subclasses.rule_for(x, second, weight)):

        def on_rows(x: Tensor, second: Tensor | None, weight: Tensor | None, into: Into) -> Any:
            own_residual, own_gate = (second, None) if gate is None else (None, second)
            return normalize(x, own_residual, own_gate, weight, into, eps, options, returns_sum)

        inputs = subclasses.Inputs(x, second, weight, into, options.group_size, second_name)
        return rule(on_rows, inputs)

    refuse_into(into, reason)
    number = checked_float("eps", eps, x, 0)
    arguments = x, residual, gate, weight, None, number, options
    if reason:
        y, _, summed = operators.forward.in_torch_operators(arguments, reason)
    else:
        operators.forward.signature.check_types(arguments)
        if into is not None:
            options = _options_for(into, weight, options)
        if not watchers.is_tracing():
            settings = operators.forward, into, number, options, returns_sum
            return RMSNormFunction.apply(x, residual, gate, weight, settings)
        buffer = pinned_buffer_of(into, weight)
        y, _, summed = operators.forward(x, residual, gate, weight, buffer, number, options)
    return (y, summed if stores_sum(x, residual, options) else x) if returns_sum else y


def _options_for(into: Into, weight: Tensor | None, options: Options) -> Options:
    check_into(into, weight)
    if isinstance(into, GradientSink) and into.is_exact:
        return options._replace(layout_independent=True)
    return options


def check_settings(eps: float, **options: Any) -> None:
    """For a module's constructor, which should refuse what its first call would."""
    check_number("eps", eps)
    check_float("eps", eps, 0)
    record = Options(**options)
    operators.forward.signature.named("options").check(record)
    check_integer("sm_margin", record.sm_margin, 0)

"""The derivative, written once for the eager function and for the registered operator."""

from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pytriton_ops.norm import operators
from pytriton_ops.norm.problem import Gating, Options, Wanted
from pytriton_ops.norm.torch_backend import activated
from pytriton_ops.runtime import backward_pass
from pytriton_ops.runtime.delivery import Kept, split_destination
from pytriton_ops.runtime.gradient_sink import Into
from pytriton_ops.runtime.operator import Results

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # x, the residual or gate, weight

_wanted = cache(Wanted)  # finding a record is several times faster than building one
_run_backward_if_plain = operators.backward.run_if_plain


class RMSNormFunction(torch.autograd.Function):
    """y, or (y, x + residual), for eager calls.

    Unlike the operator's derivative it can hold a `GradientSink`, and can fold in the gradient of
    a second result that is x itself.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        settings: tuple[Callable[..., Results], Into, float, Options, bool],
    ) -> Tensor | tuple[Tensor, Tensor]:
        run, into, eps, options, returns_sum = settings
        y, rstd, summed = run(x, residual, weight, None, eps, options, None)
        if summed is not None and not stores_sum(x, residual, options):
            summed = None
        _save(ctx, x, residual, weight, summed, rstd, into, options)
        if not returns_sum:
            return y
        # Autograd would make a view of x itself, and Megatron's pipeline refuses views.
        return y, x.detach() if summed is None else summed

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None = None) -> Any:
        into, options, x_dtype, residual_dtype = ctx.settings
        wants = ctx.needs_input_grad
        if not backward_pass.wants_everything():
            wants = _wanted_in_this_pass(ctx, residual_dtype is not None, into)
        if dy is None:  # autograd casts each gradient to its input's dtype
            return tuple(dsum if wants[i] and i < 2 else None for i in range(len(wants)))

        wanted, in_order_of_inputs = _demand(wants, x_dtype, residual_dtype)
        add = None if wanted.dx_dtype is None else dsum
        x, weight, rstd = ctx.saved_tensors
        results = None
        if into is None and not is_dynamo_compiling():  # the usual pass, by the shortest way
            results = _run_backward_if_plain(dy, x, rstd, weight, add, wanted, 0.0, options)
        if results is None:
            rstd = _RstdOf.apply(x, rstd) if torch.is_grad_enabled() else rstd
            arguments = dy, x, rstd, weight, add, wanted, 0.0, options
            if into is None or not wanted.dweight:
                results = operators.backward(*arguments)
            else:
                edge = ctx.next_functions[1 + (residual_dtype is not None)][0]
                results = operators.backward_to_sink(arguments, into, edge)
        return in_order_of_inputs((*results, None))

    @staticmethod
    def returns_sum(settings: tuple[Any, ...]) -> bool:
        return settings[-1]


@operators.forward.derivative
class _OperatorFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Results:
        x, residual, weight, into, eps, options, eps_tensor = arguments
        recorded, kept = split_destination(into)
        y, rstd, summed = operators.forward(x, residual, weight, recorded, eps, options, eps_tensor)
        summed = summed if stores_sum(x, residual, options) else None
        ctx.mark_non_differentiable(rstd)
        _save(ctx, x, residual, weight, summed, rstd, kept, options)
        return y, rstd, summed

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _drstd: None, dsum: Tensor | None) -> Any:
        return RMSNormFunction.backward(ctx, dy, dsum)


class GatedRMSNormFunction(torch.autograd.Function):
    """The gated norm for eager calls. Unlike the operator's derivative it can hold a sink."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Tensor,
        weight: Tensor | None,
        settings: tuple[Callable[..., Results], Into, float, Gating, Options],
    ) -> Tensor:
        run, into, eps, gating, options = settings
        y, rstd, _ = run(x, gate, weight, None, eps, gating, options, None)
        ctx.save_for_backward(x, gate, weight, rstd)
        ctx.settings = into, gating, options
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return *_gated_gradients(ctx, dy), None


@operators.gated_forward.derivative
class _GatedOperatorFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Results:
        x, gate, weight, into, _eps, gating, options, _eps_tensor = arguments
        recorded, kept = split_destination(into)
        y, rstd, _ = operators.gated_forward(x, gate, weight, recorded, *arguments[4:])
        ctx.mark_non_differentiable(rstd)
        ctx.save_for_backward(x, gate, weight, rstd)
        ctx.set_materialize_grads(False)
        ctx.settings = kept, gating, options
        return y, rstd, None

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_unused: None) -> Any:
        gradients = () if dy is None else _gated_gradients(ctx, dy)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def stores_sum(x: Tensor, residual: Tensor | None, options: Options) -> bool:
    return residual is not None or options.residual_dtype not in (None, x.dtype)


def _save(
    ctx: Any,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    summed: Tensor | None,
    rstd: Tensor,
    into: Kept,
    options: Options,
) -> None:
    ctx.save_for_backward(x if summed is None else summed, weight, rstd)
    ctx.set_materialize_grads(False)
    ctx.settings = into, options, x.dtype, None if residual is None else residual.dtype


@cache
def _demand(
    wants: tuple[bool, ...], x_dtype: torch.dtype, residual_dtype: torch.dtype | None
) -> tuple[Wanted, Callable[[Results], Any]]:
    """What to compute for these inputs, and how to deal out (dx, second dx, dweight, None)."""
    wants_x, wants_residual, wants_weight, *others = wants
    dx_dtype = x_dtype if wants_x else residual_dtype if wants_residual else None
    second_dtype = residual_dtype if wants_residual and residual_dtype != dx_dtype else None
    dx, second_dx, dweight, none = range(4)
    sources = (
        dx if wants_x else none,
        none if not wants_residual else dx if second_dtype is None else second_dx,
        dweight if wants_weight else none,
        *[none] * len(others),
    )
    return Wanted(dx_dtype, second_dtype, wants_weight), itemgetter(*sources)


def _gated_gradients(ctx: Any, dy: Tensor) -> Gradients:
    into, gating, options = ctx.settings
    wants_x, wants_gate, wants_weight, *_ = (
        ctx.needs_input_grad
        if backward_pass.wants_everything()
        else _wanted_in_this_pass(ctx, True, into)
    )
    x, gate, weight, rstd = ctx.saved_tensors
    wanted = _wanted(x.dtype if wants_x else None, gate.dtype if wants_gate else None, wants_weight)
    if torch.is_grad_enabled():
        factor = activated(gate.to(rstd.dtype), gating.activation) if gating.gate_first else None
        rstd = _RstdOf.apply(x if factor is None else x * factor, rstd)

    arguments = dy, x, gate, rstd, weight, wanted, 0.0, gating, options
    if into is None or not wants_weight:
        dx, dgate, dweight = operators.gated_backward(*arguments)
    else:
        edge = ctx.next_functions[2][0]
        dx, dgate, dweight = operators.gated_backward_to_sink(arguments, into, edge)
    return dx if wants_x else None, dgate if wants_gate else None, dweight if wants_weight else None


def _wanted_in_this_pass(ctx: Any, has_residual: bool, into: Kept) -> tuple[bool, ...]:
    needs_x, needs_residual, needs_weight, *others = ctx.needs_input_grad
    edges = ctx.next_functions  # an argument that is None has no edge
    # A gradient computed in vain is dropped, but one added to a buffer would stay.
    wants_weight = backward_pass.may_want_weight if into is None else backward_pass.wants
    return (
        needs_x and backward_pass.wants(edges[0][0]),
        needs_residual and backward_pass.wants(edges[1][0]),
        needs_weight and wants_weight(edges[1 + has_residual][0]),
        *others,
    )


class _RstdOf(torch.autograd.Function):
    """Connects the saved rstd to x, as a second derivative needs: d rstd / dx = -rstd³ x / N."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rstd: Tensor) -> Tensor:
        rstd = rstd.detach()
        ctx.save_for_backward(x, rstd)
        return rstd

    @staticmethod
    def backward(ctx: Any, drstd: Tensor) -> Any:
        x, rstd = ctx.saved_tensors
        rows = x.reshape(*rstd.shape, x.numel() // max(rstd.numel(), 1))
        return ((drstd * rstd**3 / -rows.shape[-1])[..., None] * rows).reshape(x.shape), None

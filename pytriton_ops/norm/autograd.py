"""The derivative, written once for the eager function and for the registered operator."""

from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from pytriton_ops.norm import dispatch, ops
from pytriton_ops.norm.gradient_sink import GradientSink
from pytriton_ops.norm.problem import Gradients, Options, Wanted
from pytriton_ops.runtime import backward_pass
from pytriton_ops.runtime.live_tensors import keep_by_reference

Into = Tensor | GradientSink | None

_wanted = cache(Wanted)  # finding a record is several times faster than building one


def normalize_traced(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    into: Into,
    options: Options,
    returns_sum: bool,
) -> Any:
    """What `RMSNormFunction` returns, through the operator that a compiler sees."""
    buffer = into.destination() if isinstance(into, GradientSink) else into
    y, _, total = ops.forward(x, residual, weight, options, buffer)
    return (y, x if total is None else total) if returns_sum else y


class RMSNormFunction(torch.autograd.Function):
    """y, or (y, x + residual), connected to the graph."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        settings: tuple[Into, Options, bool, bool],
    ) -> Tensor | tuple[Tensor, Tensor]:
        into, options, returns_sum, as_operator = settings
        run = ops.forward if as_operator else dispatch.forward
        y, rstd, total = run(x, residual, weight, options)
        _save(ctx, x, residual, weight, total, rstd, into, options)
        if not returns_sum:
            return y
        # Autograd would make a view of x itself, and Megatron's pipeline refuses views.
        return y, x.detach() if total is None else total

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None = None) -> Any:
        return *_gradients(ctx, dy, dtotal), None


def _save(
    ctx: Any,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    total: Tensor | None,
    rstd: Tensor,
    into: Into,
    options: Options,
) -> None:
    ctx.save_for_backward(x if total is None else total, weight, rstd)
    ctx.set_materialize_grads(False)
    ctx.settings = into, options, x.dtype, None if residual is None else residual.dtype


def _gradients(ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> Gradients:
    """The gradients of x, the residual and the weight."""
    into, options, x_dtype, residual_dtype = ctx.settings
    wants_x, wants_residual, wants_weight = (
        ctx.needs_input_grad[:3]
        if backward_pass.wants_everything()
        else _wanted_in_this_pass(ctx, residual_dtype is not None, into)
    )
    if dy is None:
        # Autograd casts each gradient to its input's dtype.
        return dtotal if wants_x else None, dtotal if wants_residual else None, None

    dx_dtype = x_dtype if wants_x else residual_dtype if wants_residual else None
    second_dtype = residual_dtype if wants_residual and residual_dtype != dx_dtype else None
    wanted = _wanted(dx_dtype, second_dtype, wants_weight)
    sink = into if wants_weight else None
    buffer = sink if sink is None or isinstance(sink, Tensor) else sink.destination()
    add = None if dx_dtype is None else dtotal
    x, weight, rstd = ctx.saved_tensors

    run = ops.backward if ops.are_needed(dy, x, weight, add) else dispatch.backward
    if torch.is_grad_enabled():
        with torch.no_grad():
            results = run(dy, x, rstd, weight, add, buffer, options, wanted)
        dx, second_dx, dweight = (
            None if result is None else _NoSecondDerivative.apply(result, dy, x, weight, add)
            for result in results
        )
    else:
        dx, second_dx, dweight = run(dy, x, rstd, weight, add, buffer, options, wanted)

    if sink is not None:
        dweight = _placeholder(sink, weight)
    dresidual = dx if second_dx is None else second_dx
    return dx if wants_x else None, dresidual if wants_residual else None, dweight


def _wanted_in_this_pass(ctx: Any, has_residual: bool, into: Into) -> tuple[bool, bool, bool]:
    needs_x, needs_residual, needs_weight = ctx.needs_input_grad[:3]
    edges = ctx.next_functions  # an argument that is None has no edge
    # A gradient computed in vain is dropped, but one added to a buffer would stay.
    wants_weight = backward_pass.may_want_weight if into is None else backward_pass.wants
    return (
        needs_x and backward_pass.wants(edges[0][0]),
        needs_residual and backward_pass.wants(edges[1][0]),
        needs_weight and wants_weight(edges[1 + has_residual][0]),
    )


def _placeholder(sink: Tensor | GradientSink, weight: Tensor) -> Tensor | None:
    placeholder = sink.placeholder() if isinstance(sink, GradientSink) else None
    if placeholder is None and not backward_pass.wants_everything():
        # autograd.grad, which zero-bubble pipelines and the compiler call, fails on None.
        return torch.zeros_like(weight)
    return placeholder


class _NoSecondDerivative(torch.autograd.Function):
    """Lets `create_graph=True` pass, and raises only if the gradient is then differentiated."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *_sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *_gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "pytriton_ops' RMSNorm has no second derivative; "
            "use torch.nn.functional.rms_norm where one is needed"
        )


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, residual, weight, into, *fields = inputs
    options = Options(*fields)
    _, rstd, total = output
    if into is not None:
        keep_by_reference(into)
    ctx.stores_sum = ops.stores_sum(x, residual, options)
    ctx.mark_non_differentiable(*([rstd] if ctx.stores_sum else [rstd, total]))
    _save(ctx, x, residual, weight, total if ctx.stores_sum else None, rstd, into, options)


def _operator_backward(ctx: Any, dy: Tensor | None, _drstd: None, dtotal: Tensor | None) -> Any:
    gradients = _gradients(ctx, dy, dtotal if ctx.stores_sum else None)
    return *gradients, None, *[None] * len(Options._fields)


torch.library.register_autograd(
    ops.forward_op, _operator_backward, setup_context=_save_for_operator
)

"""The two halves of each form of the cross entropy, and the derivatives that join them."""

from typing import Any

import torch
from torch import Tensor

from pytriton_ops.losses.cross_entropy import plan, torch_backend
from pytriton_ops.losses.cross_entropy.problem import (
    BackwardProblem,
    ForwardProblem,
    LinearBackwardProblem,
    LinearForwardProblem,
)
from pytriton_ops.runtime import backward_pass
from pytriton_ops.runtime.delivery import Delivery, split_destination
from pytriton_ops.runtime.gradient_sink import Into
from pytriton_ops.runtime.live_tensors import RUNS_ON_EVERY_CALL
from pytriton_ops.runtime.operator import Operator, Results

forward = Operator(
    "cross_entropy_forward",
    ForwardProblem,
    results=3,
    plan=plan.forward,
    plain=torch_backend.forward,
)
backward = Operator(
    "cross_entropy_backward",
    BackwardProblem,
    results=1,
    plan=plan.backward,
    plain=torch_backend.backward,
)
linear_forward = Operator(
    "linear_cross_entropy_forward",
    LinearForwardProblem,
    results=3,
    plan=plan.linear_forward,
    plain=torch_backend.linear_forward,
)
_LINEAR_BACKWARD: dict[str, Any] = {
    "problem": LinearBackwardProblem,
    "results": 2,
    "plan": plan.linear_backward,
    "plain": torch_backend.linear_backward,
}
linear_backward = Operator(
    "linear_cross_entropy_backward", without=["weight_grad_into"], **_LINEAR_BACKWARD
)
linear_backward_into = Operator(
    "linear_cross_entropy_backward_into",
    mutates={"weight_grad_into": "Tensor(a!)"},
    tags=[RUNS_ON_EVERY_CALL],
    **_LINEAR_BACKWARD,
)
_linear_backward_to_sink = Delivery(linear_backward, linear_backward_into, "wants_weight")


@forward.derivative
class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, *arguments: Any) -> Results:
        return _saving(ctx, forward(logits, *arguments), [logits], *arguments)

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor | None, *_: None) -> Any:
        grad = None if loss_grad is None else backward(loss_grad, *_saved(ctx))[0]
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


@linear_forward.derivative
class LinearCrossEntropy(torch.autograd.Function):
    """An eager call may apply it with a `GradientSink`, which an operator cannot take."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, into: Into, *arguments: Any) -> Results:
        recorded, ctx.into = split_destination(into)
        results = linear_forward(hidden, weight, recorded, *arguments)
        return _saving(ctx, results, [hidden, weight], *arguments)

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor | None, *_: None) -> Any:
        grads = (None, None) if loss_grad is None else _linear_gradients(ctx, loss_grad)
        return *grads, *[None] * (len(ctx.needs_input_grad) - 2)


def _saving(ctx: Any, results: Results, inputs: list[Tensor], *arguments: Any) -> Results:
    labels, smoothing, z_coeff, coefficients, options, _return_argmax, _group_name = arguments
    _, statistics, _ = results
    ctx.save_for_backward(statistics, *inputs, labels, coefficients)
    ctx.settings = smoothing, z_coeff, options
    ctx.mark_non_differentiable(statistics)
    ctx.set_materialize_grads(False)
    return results


def _saved(ctx: Any) -> tuple[Any, ...]:
    """In the order of a backward half's arguments."""
    (*tensors, coefficients), (smoothing, z_coeff, options) = ctx.saved_tensors, ctx.settings
    return *tensors, smoothing, z_coeff, coefficients, options


def _linear_gradients(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    wanted = ctx.needs_input_grad[:2]
    if not backward_pass.wants_everything():  # each gradient costs a matrix product
        edges = zip(wanted, ctx.next_functions, strict=False)
        wanted = [is_needed and backward_pass.wants(node) for is_needed, (node, _) in edges]
    wants_hidden, wants_weight = wanted
    arguments = loss_grad, *_saved(ctx), *wanted
    if ctx.into is None or not wants_weight:
        hidden_grad, weight_grad = linear_backward(*arguments)
    else:
        edge = ctx.next_functions[1][0]
        hidden_grad, weight_grad = _linear_backward_to_sink(arguments, ctx.into, edge)
    return hidden_grad if wants_hidden else None, weight_grad if wants_weight else None

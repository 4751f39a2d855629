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
from pytriton_ops.runtime.schema import Entry, Retired

_SETTINGS = """labels label_smoothing z_coeff coefficients ignore_index vocab_start vocab_size
    backend"""
_TENSORS = "label_smoothing_tensor z_coeff_tensor"
_FORWARD = f"{_SETTINGS} return_argmax group_name allow_unknown_labels {_TENSORS}"
_LINEAR_BACKWARD = f"{_SETTINGS} wants_hidden wants_weight {_TENSORS}"
_RETIRED = {
    "coefficients": Retired(
        "Tensor?", None, lambda both: dict(zip(_TENSORS.split(), both.unbind(), strict=True))
    )
}

forward = Operator(
    ForwardProblem,
    Entry("cross_entropy_forward", f"logits {_FORWARD}"),
    results=3,
    plan=plan.forward,
    in_torch=torch_backend.forward,
    retired=_RETIRED,
)
backward = Operator(
    BackwardProblem,
    Entry("cross_entropy_backward", f"loss_grad statistics logits {_SETTINGS} {_TENSORS}"),
    results=1,
    plan=plan.backward,
    in_torch=torch_backend.backward,
    retired=_RETIRED,
)
linear_forward = Operator(
    LinearForwardProblem,
    Entry("linear_cross_entropy_forward", f"hidden weight weight_grad_into {_FORWARD}"),
    results=3,
    plan=plan.linear_forward,
    in_torch=torch_backend.linear_forward,
    retired=_RETIRED,
)
linear_backward = Operator(
    LinearBackwardProblem,
    Entry(
        "linear_cross_entropy_backward",
        f"loss_grad statistics hidden weight {_LINEAR_BACKWARD}",
        without=["weight_grad_into"],
    ),
    Entry(
        "linear_cross_entropy_backward_into",
        f"loss_grad statistics hidden weight weight_grad_into {_LINEAR_BACKWARD}",
        tags=[RUNS_ON_EVERY_CALL],
    ),
    results=2,
    plan=plan.linear_backward,
    in_torch=torch_backend.linear_backward,
    mutates={"weight_grad_into": "Tensor(a!)"},
    retired=_RETIRED,
)
_linear_backward_to_sink = Delivery(linear_backward, "wants_weight")


@forward.derivative
class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, *arguments: Any) -> Results:
        return _saving(ctx, forward(logits, *arguments), [logits], *arguments)

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor | None, *_: None) -> Any:
        grad = None
        if loss_grad is not None:
            (grad,) = backward(loss_grad, *ctx.saved_tensors, *ctx.settings)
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
    labels, smoothing, z_coeff, options, _return_argmax, _merging = arguments
    _, statistics, _ = results
    ctx.save_for_backward(statistics, *inputs, labels)
    ctx.settings = smoothing, z_coeff, options
    ctx.mark_non_differentiable(statistics)
    ctx.set_materialize_grads(False)
    return results


def _linear_gradients(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    wanted = ctx.needs_input_grad[:2]
    if not backward_pass.wants_everything():  # each gradient costs a matrix product
        edges = zip(wanted, ctx.next_functions, strict=False)
        wanted = [is_needed and backward_pass.wants(node) for is_needed, (node, _) in edges]
    wants_hidden, wants_weight = wanted
    statistics, hidden, weight, labels = ctx.saved_tensors
    arguments = loss_grad, statistics, hidden, weight, None, labels, *ctx.settings, *wanted
    if ctx.into is None or not wants_weight:
        hidden_grad, weight_grad = linear_backward(*arguments)
    else:
        edge = ctx.next_functions[1][0]
        hidden_grad, weight_grad = _linear_backward_to_sink(arguments, ctx.into, edge)
    return hidden_grad if wants_hidden else None, weight_grad if wants_weight else None

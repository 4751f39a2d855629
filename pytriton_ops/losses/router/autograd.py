"""The router losses' two halves, and the derivative that joins them."""

from typing import Any

import torch
from torch import Tensor

from pytriton_ops.losses.router import plan, torch_backend
from pytriton_ops.losses.router.problem import BackwardProblem, ForwardProblem
from pytriton_ops.runtime import torch_private
from pytriton_ops.runtime.live_tensors import RUNS_ON_EVERY_CALL
from pytriton_ops.runtime.operator import Operator, Results

_FORWARD: dict[str, Any] = {
    "results": 4,
    "plan": plan.forward,
    "plain": torch_backend.forward,
    "mutates": {"running_counts": "Tensor(a3!)?"},
    "labels": {"sequences": "num_sequences"},
}
forward = Operator("router_forward", ForwardProblem, **_FORWARD)
# Whether a call adds to the running counts is decided on the host.
forward_counting = Operator(
    "router_forward_counting", ForwardProblem, tags=[RUNS_ON_EVERY_CALL], **_FORWARD
)
backward = Operator(
    "router_backward", BackwardProblem, results=1, plan=plan.backward, plain=torch_backend.backward
)


def forward_for(running_counts: Tensor | None) -> Operator:
    return forward if running_counts is None else forward_counting


@forward_counting.derivative
@forward.derivative
class _RouterLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Results:
        logits, valid, sequence_ids, running_counts, *settings = arguments[:8]
        *_, weights = results = forward_for(running_counts)(*arguments)
        if running_counts is not None:
            torch_private.exempt_from_compiled_recompute(weights)
        ctx.save_for_backward(logits, valid, sequence_ids)
        ctx.mark_non_differentiable(weights)
        ctx.set_materialize_grads(False)
        ctx.kept = weights, settings
        return results

    @staticmethod
    def backward(ctx: Any, aux_grad: Tensor | None, z_grad: Tensor | None, *_: None) -> Any:
        weights, settings = ctx.kept
        (grad,) = backward(*ctx.saved_tensors, weights, aux_grad, z_grad, *settings)
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)

"""The MTP operators, and the derivative that joins the loss's two halves."""

from typing import Any

import torch
from torch import Tensor

from pytriton_ops.losses.mtp import plan, torch_backend
from pytriton_ops.losses.mtp.problem import BackwardProblem, ForwardProblem, TargetsProblem
from pytriton_ops.runtime.floats import Float
from pytriton_ops.runtime.operator import Operator, Results
from pytriton_ops.runtime.schema import Entry

targets = Operator(
    TargetsProblem,
    Entry("mtp_targets"),
    results=3,
    plan=plan.targets,
    in_torch=torch_backend.targets,
)
forward = Operator(
    ForwardProblem,
    Entry("mtp_forward", "losses mask counts main_count factor backend factor_tensor"),
    results=2,
    plan=plan.forward,
    in_torch=torch_backend.forward,
    labels={
        "losses": "token_losses",
        **{name: f"targets.{name}" for name in ("mask", "counts", "main_count")},
    },
)
backward = Operator(
    BackwardProblem,
    Entry("mtp_backward", "loss_grad mask counts main_count factor dtype backend factor_tensor"),
    results=1,
    plan=plan.backward,
    in_torch=torch_backend.backward,
)


@forward.derivative
class _MtpLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        mask: Tensor,
        counts: Tensor,
        main_count: Tensor | None,
        factor: Float,
        backend: str | None,
        *losses: Tensor,
    ) -> Results:
        _, per_depth = results = forward(list(losses), mask, counts, main_count, factor, backend)
        ctx.save_for_backward(mask, counts, main_count)
        ctx.settings = factor, losses[0].dtype, backend
        ctx.is_stacked = losses[0].dim() == 3
        ctx.mark_non_differentiable(per_depth)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor | None, _: None) -> Any:
        if loss_grad is None:
            return (None,) * len(ctx.needs_input_grad)
        (grad,) = backward(loss_grad, *ctx.saved_tensors, *ctx.settings)
        grads = [grad] if ctx.is_stacked else grad.unbind()
        return *[None] * (len(ctx.needs_input_grad) - len(grads)), *grads

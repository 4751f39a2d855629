"""The balance loss's two halves, and the derivative that joins them."""

from typing import Any

import torch
from torch import Tensor

from pytriton_ops.losses.balance import plan, torch_backend
from pytriton_ops.losses.balance.problem import BackwardProblem, ForwardProblem
from pytriton_ops.runtime.operator import Operator, Results
from pytriton_ops.runtime.schema import Entry

forward = Operator(
    ForwardProblem,
    Entry("balance_forward", "probs counts total tokens factor backend factor_tensor"),
    results=1,
    plan=plan.forward,
    in_torch=torch_backend.forward,
    labels={"counts": "tokens_per_expert", "total": "total_num_tokens"},
)
backward = Operator(
    BackwardProblem,
    Entry("balance_backward", "loss_grad counts total rows tokens factor backend factor_tensor"),
    results=1,
    plan=plan.backward,
    in_torch=torch_backend.backward,
)


@forward.derivative
class _BalanceLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, probs: Tensor, counts: Tensor, total: Tensor | None, *settings: Any
    ) -> Results:
        results = forward(probs, counts, total, *settings)
        ctx.save_for_backward(counts, total)
        ctx.settings = probs.shape[0], *settings
        return results

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> Any:
        (grad,) = backward(loss_grad, *ctx.saved_tensors, *ctx.settings)
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)

"""`fused_moe_aux_loss` in torch operators."""

from typing import Any

from torch import Tensor

from pytriton_ops.losses.balance.problem import BackwardProblem, ForwardProblem, per_tokens_squared
from pytriton_ops.runtime.floats import Float
from pytriton_ops.runtime.problem import arithmetic_dtype


def forward(_: ForwardProblem, probs: Tensor, counts: Tensor, **divisor: Any) -> tuple[Tensor]:
    counts = counts.detach().to(arithmetic_dtype(probs.dtype))
    scale = _scale(counts, **divisor)
    loss = scale * (probs.sum(0, dtype=counts.dtype) * counts).sum()
    return (loss.masked_fill(scale == 0, 0).to(probs.dtype),)


def backward(
    problem: BackwardProblem, loss_grad: Tensor, counts: Tensor, **divisor: Any
) -> tuple[Tensor]:
    counts = counts.detach().to(arithmetic_dtype(loss_grad.dtype))
    row = _scale(counts, **divisor) * loss_grad.to(counts.dtype) * counts
    return (row.to(loss_grad.dtype).repeat(problem.rows, 1),)


def _scale(like: Tensor, total: Tensor | None, tokens: int, factor: Float) -> Tensor:
    factor = per_tokens_squared(factor, tokens)
    if total is None:
        return like.new_ones(()) * factor
    total = total.detach().to(like.dtype).reshape(())
    return (factor / total / total).masked_fill(total == 0, 0)

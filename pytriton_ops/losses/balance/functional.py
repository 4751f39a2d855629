"""The balance loss from scores and counts that the caller already has, with TE's signature."""

from typing import Any

import torch
from torch import Tensor

from pytriton_ops.losses.backends import backend_for
from pytriton_ops.losses.checks import (
    FLOATS,
    INDICES,
    check_integer,
    check_number,
    check_scalar_tensor,
    check_tensor,
    refuse_second_derivative,
)
from pytriton_ops.losses.tracing import operator_when_traced
from pytriton_ops.runtime.backends import check_backend_name


def fused_moe_aux_loss(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    num_experts: int,
    topk: int,
    coeff: float,
    *,
    backend: str | None = None,
) -> Tensor:
    """A drop-in for Transformer Engine's function of this name, which repeats bit for bit.

        loss = coeff * num_experts / (topk * T^2) * sum_c tokens_per_expert[c] * sum_r probs[r, c]

    It is computed in float32 and returned in the dtype of `probs`. It is 0 when T is.

    Args:
        probs: [rows, columns]; the columns are one or more runs of `num_experts`.
        tokens_per_expert: [columns], integer or floating. It gets no gradient.
        total_num_tokens: T: an int, or a tensor of one element on the same device.
        num_experts: How many experts there are.
        topk: Experts per token.
        coeff: The loss's coefficient.
        backend: "cuda", "triton" or "torch"; by default the best that serves.
    """
    check_tensor("probs", probs, FLOATS)
    check_integer("num_experts", num_experts, 1)
    check_integer("topk", topk, 1)
    check_number("coeff", coeff)
    check_backend_name(backend)
    if probs.dim() != 2 or probs.shape[1] == 0 or probs.shape[1] % num_experts:
        raise ValueError(
            f"probs has shape {tuple(probs.shape)}; "
            f"expected (rows, a positive multiple of num_experts = {num_experts})"
        )
    check_tensor(
        "tokens_per_expert", tokens_per_expert, INDICES + FLOATS, probs.device, probs.shape[1:]
    )

    if isinstance(total_num_tokens, Tensor):
        check_scalar_tensor("total_num_tokens", total_num_tokens, probs.device)
        total, tokens = total_num_tokens, 1
    else:
        check_integer("total_num_tokens", total_num_tokens, 0)
        total, tokens = None, total_num_tokens
    options = tokens, float(coeff) * num_experts / topk, backend
    return _BalanceLoss.apply(probs, tokens_per_expert, total, options)


class _BalanceLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        probs: Tensor,
        counts: Tensor,
        total: Tensor | None,
        options: tuple[int, float, str | None],
    ) -> Tensor:
        ctx.save_for_backward(counts, total)
        ctx.options = probs.shape[0], *options
        return _balance_forward(probs, counts, total, *options)

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> Any:
        refuse_second_derivative("fused_moe_aux_loss")
        counts, total = ctx.saved_tensors
        return _balance_backward(loss_grad, counts, total, *ctx.options), None, None, None


@operator_when_traced(lambda probs, *_: probs.new_empty(()))
def _balance_forward(
    probs: Tensor,
    counts: Tensor,
    total: Tensor | None,
    tokens: int,
    factor: float,
    backend: str | None,
) -> Tensor:
    return backend_for(backend, probs.device, probs.dtype).balance_forward(
        probs, counts, total, _per_tokens_squared(factor, tokens)
    )


@operator_when_traced(lambda grad, counts, _, rows, *__: grad.new_empty(rows, counts.shape[0]))
def _balance_backward(
    loss_grad: Tensor,
    counts: Tensor,
    total: Tensor | None,
    rows: int,
    tokens: int,
    factor: float,
    backend: str | None,
) -> Tensor:
    return backend_for(backend, counts.device, loss_grad.dtype).balance_backward(
        loss_grad, rows, counts, total, _per_tokens_squared(factor, tokens)
    )


def _per_tokens_squared(factor: float, tokens: int) -> float:
    """Done inside the operators: they may take a symbolic int, but the compiler fixes a float."""
    return factor / tokens / tokens if tokens else 0.0

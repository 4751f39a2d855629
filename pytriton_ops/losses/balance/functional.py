"""The balance loss from scores and counts that the caller already has, with TE's signature."""

from torch import Tensor

from pytriton_ops.losses.balance.autograd import forward
from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import check_integer, check_is_tensor
from pytriton_ops.runtime.floats import checked_float


def fused_moe_aux_loss(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    num_experts: int,
    topk: int,
    coeff: float,
    *,
    backend: Backend | None = None,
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
        backend: "cuda", "triton" or "torch"; by default the best that can run.
    """
    check_is_tensor("probs", probs)
    check_integer("num_experts", num_experts, 1)
    check_integer("topk", topk, 1)
    if probs.dim() != 2 or probs.shape[1] == 0 or probs.shape[1] % num_experts:
        raise ValueError(
            f"probs has shape {tuple(probs.shape)}; "
            f"expected (rows, a positive multiple of num_experts = {num_experts})"
        )
    if isinstance(total_num_tokens, Tensor):
        total, tokens = total_num_tokens, 1
    else:
        check_integer("total_num_tokens", total_num_tokens, 0)
        total, tokens = None, total_num_tokens
    factor = checked_float("coeff", coeff, probs) * num_experts / topk
    return forward(probs, tokens_per_expert, total, tokens, factor, backend)[0]

"""The entries of the table that Transformer Engine has too. Each takes the same arguments."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    from transformer_engine.pytorch import RMSNorm

    norm = RMSNorm(len(weight), eps, device=x.device, dtype=x.dtype)
    norm.weight = weight
    return norm(x)


def _router(logits: Tensor, topk: int, aux_coeff: float, z_coeff: float) -> Any:
    """TE has no z loss."""
    from transformer_engine.pytorch.router import fused_compute_score_for_moe_aux_loss

    is_chosen, scores = fused_compute_score_for_moe_aux_loss(logits, topk, "softmax")
    aux = _balance(scores, is_chosen.sum(0), topk, aux_coeff)
    return aux, z_coeff * logits.logsumexp(1).square().mean(), is_chosen.sum(0)


def _balance(probs: Tensor, tokens_per_expert: Tensor, topk: int, coeff: float) -> Tensor:
    from transformer_engine.pytorch.router import fused_moe_aux_loss

    return fused_moe_aux_loss(probs, tokens_per_expert, *probs.shape, topk, coeff)


IN_TE: dict[str, Callable[..., Any]] = {
    "rms_norm": _norm,
    "rms_norm, few rows": _norm,
    "router_losses": _router,
    "fused_moe_aux_loss": _balance,
}

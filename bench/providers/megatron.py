"""Megatron-Core's unfused losses, eager and compiled."""

import warnings
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from bench.cases import AUX_COEFF, MTP_FACTOR, TOPK, Z_COEFF, Case
from bench.providers.implementation import Implementation, Outputs, with_output_layer
from bench.providers.pytorch import compiled

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about each optional package that is absent
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.multi_token_prediction import roll_tensor


def build(settings: str | None, case: Case, _sm_margin: int) -> Implementation:
    if case.is_cross_entropy:
        loss = (
            vocab_parallel_cross_entropy if settings is None else fused_vocab_parallel_cross_entropy
        )
        head = with_output_layer(case, partial(_on_one_rank, loss))
        return Implementation(head, is_compiled=settings is not None)
    functions: dict[str, Callable[..., Any]] = {"router": _router, "balance": _balance, "mtp": _mtp}
    function = functions[case.operation]
    return Implementation(function) if settings is None else compiled(function, settings)


def _on_one_rank(loss: Callable[..., Tensor], logits: Tensor, labels: Tensor) -> Tensor:
    """Without its collectives. Its backward overwrites what it saved, which the hooks allow."""
    group = SimpleNamespace(rank=lambda: 0, size=lambda: 1)
    with (
        mock.patch("torch.distributed.all_reduce", lambda *_, **__: None),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        return loss(logits[None], labels[None], tp_group=group)[0]


def _router(logits: Tensor) -> Outputs:
    chosen, scores = moe_utils.compute_routing_scores_for_aux_loss(logits, TOPK, "softmax")
    return _balance(scores, chosen.sum(0)), moe_utils.z_loss_func(logits, Z_COEFF)


def _balance(probs: Tensor, counts: Tensor) -> Tensor:
    tokens, experts = probs.shape
    return moe_utils.switch_load_balancing_loss_func(
        probs, counts, tokens, TOPK, experts, AUX_COEFF
    )


def _mtp(labels: Tensor, mask: Tensor, *losses: Tensor) -> Outputs:
    """The steps of `process_mtp_loss`, without its output layer and its logging."""
    shares, all_labels = [], []
    for token_losses in losses:
        labels, _ = roll_tensor(labels, return_sum=False)
        mask, count = roll_tensor(mask)
        shares.append((mask * token_losses).sum() * (MTP_FACTOR / len(losses)) / count.clamp(min=1))
        all_labels.append(labels)
    return sum(shares[1:], shares[0]), *all_labels

"""What a backend implements. Its arguments are already checked, and autograd is off."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from pytriton_ops.losses.packing import Sharding
from pytriton_ops.losses.router.running_counts import RunningCounts

SCORE_FUNCTIONS = ("softmax", "sigmoid", "sqrtsoftplus")  # kernels number them in this order


class RouterBatch(NamedTuple):
    logits: Tensor  # [tokens, experts]
    valid: Tensor | None  # [tokens]
    sequence_ids: Tensor | None  # [tokens]
    sequences: int  # 1 without ids
    score_function: str
    z_coeff: float


class RouterForward(NamedTuple):
    aux: Tensor
    z: Tensor
    counts: Tensor  # [sequences, experts]
    # All that the backward needs besides the batch: d aux / d score for each sequence and expert,
    # then one factor, (d z / d logsumexp) / logsumexp. Scores sum to 1, so a constant taken off a
    # sequence's weights changes no gradient: they are centred on zero, where they cancel least.
    weights: Tensor


class Backend(Protocol):
    def router_forward(
        self,
        batch: RouterBatch,
        topk: int,
        aux_coeff: float,
        group: dist.ProcessGroup | None,
        running: RunningCounts | None,
    ) -> RouterForward: ...

    def router_backward(
        self, batch: RouterBatch, weights: Tensor, aux_grad: Tensor | None, z_grad: Tensor | None
    ) -> Tensor: ...

    def balance_forward(
        self, probs: Tensor, counts: Tensor, total: Tensor | None, factor: float
    ) -> Tensor:
        """factor / total^2 * sum(probs * counts). Without `total`, it is already in `factor`."""

    def balance_backward(
        self, loss_grad: Tensor, rows: int, counts: Tensor, total: Tensor | None, factor: float
    ) -> Tensor: ...

    def mtp_targets(
        self,
        labels: Tensor,
        loss_mask: Tensor,
        depth: int,
        cu_seqlens: Tensor | None,
        sharding: Sharding,
        group: dist.ProcessGroup | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Labels, mask, and the counts of depths 0 to `depth`: all -1 for bad `cu_seqlens`."""

    def mtp_forward(
        self,
        losses: Sequence[Tensor],
        mask: Tensor,
        counts: Tensor,
        main_count: Tensor | None,
        factor: float,
    ) -> tuple[Tensor, Tensor]:
        """The loss and each depth's mean. `losses` is one stacked tensor, or one per depth."""

    def mtp_backward(
        self,
        loss_grad: Tensor,
        mask: Tensor,
        counts: Tensor,
        main_count: Tensor | None,
        factor: float,
        dtype: torch.dtype,
    ) -> Tensor: ...


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def gather_rows(tokens: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """[b, s] from each rank, as [ranks * b, s]."""
    if group is None:
        return tokens
    gathered = tokens.new_empty(group.size() * tokens.shape[0], tokens.shape[1])
    dist.all_gather_into_tensor(gathered, tokens, group=group)
    return gathered

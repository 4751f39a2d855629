"""The labels and masks of every depth of multi-token prediction (MTP)."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pytriton_ops.losses.indices import describe_first
from pytriton_ops.losses.mtp import autograd
from pytriton_ops.losses.packing import CpLayout, check_boundaries, sharding_of
from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import check_is_tensor
from pytriton_ops.runtime.groups import name_of


class MtpTargets(NamedTuple):
    """What `mtp_targets` returns. Counts are over the whole context-parallel group.

    The mask is boolean and the counts are int64. With weights, both are float32.
    """

    labels: Tensor  # [depth, b, s]
    mask: Tensor  # [depth, b, s]
    counts: Tensor  # [depth]: the sum of each depth's mask
    main_count: Tensor  # []: that of the unshifted mask


def mtp_targets(
    labels: Tensor,
    loss_mask: Tensor | None,
    depth: int,
    *,
    cu_seqlens: Tensor | None = None,
    cp_group: dist.ProcessGroup | None = None,
    cp_layout: CpLayout | None = None,
    ignore_index: int | None = -100,
    weighted: bool | None = None,
    check: bool = False,
    backend: Backend | None = None,
) -> MtpTargets:
    """Shifts labels and mask left by 1 to `depth` places, within documents and across ranks.

    For d in 1..depth, position i gets labels[i + d] and loss_mask[i + d] if i + d lies in the same
    document, and otherwise 0 and False.

    Args:
        labels: [b, s], int32 or int64: this rank's part of the main loss's labels.
        loss_mask: [b, s]: booleans that say which labels count or, as in Megatron, numbers that are
            their weights. None counts them all.
        depth: How many further tokens are predicted.
        cu_seqlens: The global, padded boundaries of the documents in each row, from 0 to s times
            the group's size. Without it, a row is one document.
        cp_group: The context-parallel group. Its ranks pass the same shapes and boundaries.
        cp_layout: "zigzag" or "contiguous"; required with a group.
        ignore_index: Labels of this value do not count, whatever the mask says. With None,
            no value is special.
        weighted: Whether the mask holds weights, if its dtype is not to decide. With False, any
            nonzero value counts as 1.
        check: Synchronise, and raise if `cu_seqlens` is malformed or a weight is negative or not
            finite; with `weighted=False`, if the mask holds anything but 0 and 1. Without it,
            malformed boundaries give counts of -1 (with weights, NaN) and a NaN `mtp_loss`.
        backend: "cuda", "triton" or "torch"; by default the best that can run.
    """
    check_is_tensor("labels", labels)
    if labels.dim() != 2:
        raise ValueError(f"labels has shape {tuple(labels.shape)}; expected (batch, sequence)")
    sharding = sharding_of(labels.shape[1], cp_group, cp_layout)
    if check and cu_seqlens is not None:
        check_boundaries(cu_seqlens, sharding)
    if loss_mask is None:
        loss_mask = torch.ones((), dtype=torch.bool, device=labels.device).expand(labels.shape)
    check_is_tensor("loss_mask", loss_mask)
    if weighted is None:
        weighted = loss_mask.dtype != torch.bool
    if check:
        _check_values(loss_mask, weighted)

    _, rank, ranks, zigzag = sharding
    shifted, mask, counts = autograd.targets(
        labels,
        loss_mask.detach(),
        depth,
        cu_seqlens,
        rank,
        ranks,
        zigzag,
        name_of(cp_group),
        backend,
        weighted,
        ignore_index,
    )
    return MtpTargets(shifted, mask, counts[1:], counts[0])


def _check_values(loss_mask: Tensor, weighted: bool) -> None:
    if weighted:
        wrong, expected = (loss_mask < 0) | ~loss_mask.isfinite(), "a finite weight of 0 or more"
    else:
        wrong, expected = loss_mask != loss_mask.bool(), "0 or 1, since weighted=False"
    if found := describe_first("loss_mask", loss_mask, wrong):
        raise ValueError(f"{found}; expected {expected}")

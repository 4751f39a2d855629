"""The labels and masks of every depth of multi-token prediction (MTP)."""

from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from pytriton_ops.losses.indices import describe_first
from pytriton_ops.losses.mtp import autograd
from pytriton_ops.losses.packing import CpLayout, check_boundaries, sharding_of
from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import check_is_tensor
from pytriton_ops.runtime.groups import name_of


class MtpTargets(NamedTuple):
    """What `mtp_targets` returns. Counts are int64, over the whole context-parallel group."""

    labels: Tensor  # [depth, b, s]
    mask: Tensor  # [depth, b, s], boolean
    counts: Tensor  # [depth]: the valid positions of each depth
    main_count: Tensor  # []: those of the unshifted mask


def mtp_targets(
    labels: Tensor,
    loss_mask: Tensor,
    depth: int,
    *,
    cu_seqlens: Tensor | None = None,
    cp_group: dist.ProcessGroup | None = None,
    cp_layout: CpLayout | None = None,
    check: bool = False,
    backend: Backend | None = None,
) -> MtpTargets:
    """Shifts labels and mask left by 1 to `depth` places, within documents and across ranks.

    For d in 1..depth, position i gets labels[i + d] and loss_mask[i + d] if i + d lies in the same
    document, and otherwise 0 and False.

    Args:
        labels: [b, s], int32 or int64: this rank's part of the main loss's labels.
        loss_mask: [b, s], of any dtype; nonzero where a label counts. It carries no weights.
        depth: How many further tokens are predicted.
        cu_seqlens: The global, padded boundaries of the documents in each row, from 0 to s times
            the group's size. Without it, a row is one document.
        cp_group: The context-parallel group. Its ranks pass the same shapes and boundaries.
        cp_layout: "zigzag" or "contiguous"; required with a group.
        check: Synchronise, and raise if `cu_seqlens` is malformed or the mask holds anything but
            0 and 1. Without it, malformed boundaries give counts of -1 and a NaN `mtp_loss`.
        backend: "cuda", "triton" or "torch"; by default the best that serves.
    """
    check_is_tensor("labels", labels)
    check_is_tensor("loss_mask", loss_mask)
    if labels.dim() != 2:
        raise ValueError(f"labels has shape {tuple(labels.shape)}; expected (batch, sequence)")
    sharding = sharding_of(labels.shape[1], cp_group, cp_layout)
    if check and cu_seqlens is not None:
        check_boundaries(cu_seqlens, sharding)
    if check and (found := describe_first("loss_mask", loss_mask, loss_mask != loss_mask.bool())):
        raise ValueError(f"{found}; expected 0 or 1")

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
    )
    return MtpTargets(shifted, mask, counts[1:], counts[0])

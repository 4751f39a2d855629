"""Turns Megatron's description of a microbatch into the targets of every MTP depth."""

from functools import partial

import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from pytriton_ops.losses import MtpTargets, mtp_targets


def targets_of_microbatch(
    tokens: Tensor,
    loss_mask: Tensor | None,
    config: TransformerConfig,
    *,
    tokens_are_labels: bool,
    input_mask: Tensor | None,
    packed: PackedSeqParams | None,
    cp_group: dist.ProcessGroup | None,
    backend: str | None,
    check: bool,
) -> MtpTargets:
    cp_size = 1 if cp_group is None else cp_group.size()
    shift = partial(
        mtp_targets,
        tokens,
        cu_seqlens=None if packed is None else _boundaries(packed, tokens, cp_size),
        cp_group=cp_group if cp_size > 1 else None,
        cp_layout=config.attention_cp_layout,
        check=check,
        backend=backend,
    )
    depth, weighted = config.mtp_num_layers, loss_mask is not None and loss_mask.dtype != torch.bool
    if tokens_are_labels:
        targets = shift(loss_mask, depth, weighted=weighted)
    else:  # input ids lie one place behind the labels
        labels, mask, counts, _ = shift(loss_mask, depth + 1, weighted=weighted)
        targets = MtpTargets(labels[1:], mask[1:], counts[1:], counts[0])

    if input_mask is not None:
        # A position drops out from the first depth at which it would read an invalid input.
        mask = targets.mask * shift(input_mask.bool(), depth).mask.cumprod(0).bool()
        counts = mask.sum((1, 2))
        if cp_size > 1:
            dist.all_reduce(counts, group=cp_group)
        is_sound = targets.counts.isfinite() if weighted else targets.counts >= 0
        targets = targets._replace(mask=mask, counts=counts.where(is_sound, targets.counts))
    return targets


def _boundaries(packed: PackedSeqParams, tokens: Tensor, cp_size: int) -> Tensor:
    """Megatron lets a pack end early, and takes what follows as one more document."""
    padded = packed.cu_seqlens_q_padded
    boundaries = (packed.cu_seqlens_q if padded is None else padded).to(tokens.device)
    return torch.nn.functional.pad(boundaries, (0, 1), value=tokens.shape[1] * cp_size)

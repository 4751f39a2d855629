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
        ignore_index=None,  # Megatron counts by the mask alone
        check=check,
        backend=backend,
    )
    depth, weighted = config.mtp_num_layers, loss_mask is not None and loss_mask.dtype != torch.bool
    counted, has_padding = loss_mask, packed is not None and packed.cu_seqlens_q_padded is not None
    # Megatron takes no target from padding, whatever the mask says, except over zigzag ranks.
    is_contiguous = cp_size == 1 or config.attention_cp_layout == "contiguous"
    if skips_padding := has_padding and is_contiguous:
        if loss_mask is None:
            loss_mask = torch.ones_like(tokens, dtype=torch.bool)
        counted = loss_mask.masked_fill(_is_padding(packed, tokens, cp_group), 0)

    if tokens_are_labels:
        targets = shift(counted, depth, weighted=weighted)
        if skips_padding and config.calculate_per_token_loss:  # the main loss does count it
            assert loss_mask is not None
            main_count = _summed(loss_mask.sum(dtype=targets.counts.dtype), cp_group)
            targets = targets._replace(main_count=main_count)
    else:  # input ids lie one place behind the labels
        labels, mask, counts, _ = shift(counted, depth + 1, weighted=weighted)
        targets = MtpTargets(labels[1:], mask[1:], counts[1:], counts[0])

    if input_mask is not None:
        # A position drops out from the first depth at which it would read an invalid input.
        mask = targets.mask * shift(input_mask.bool(), depth, weighted=False).mask.cumprod(0).bool()
        counts = _summed(mask.sum((1, 2)), cp_group)
        is_sound = targets.counts.isfinite() if weighted else targets.counts >= 0
        targets = targets._replace(mask=mask, counts=counts.where(is_sound, targets.counts))

    # Megatron's floor under a denominator. Malformed boundaries keep their NaN, or their -1.
    floored = targets.counts.clamp(min=1)
    if not weighted:
        floored = floored.where(targets.counts >= 0, targets.counts)
    return targets._replace(counts=floored)


def _summed(counts: Tensor, cp_group: dist.ProcessGroup | None) -> Tensor:
    if cp_group is not None and cp_group.size() > 1:
        dist.all_reduce(counts, group=cp_group)
    return counts


def _is_padding(
    packed: PackedSeqParams, tokens: Tensor, cp_group: dist.ProcessGroup | None
) -> Tensor:
    """For each of this rank's positions, in the contiguous layout."""
    real, padded = (t.to(tokens.device) for t in (packed.cu_seqlens_q, packed.cu_seqlens_q_padded))
    first = 0 if cp_group is None else cp_group.rank() * tokens.shape[1]
    positions = torch.arange(first, first + tokens.shape[1], device=tokens.device)
    # What follows the last document has no padding.
    ends = torch.nn.functional.pad(padded[:-1] + real.diff(), (0, 1), value=first + len(positions))
    return positions >= ends[torch.searchsorted(padded[1:].long(), positions, right=True)]


def _boundaries(packed: PackedSeqParams, tokens: Tensor, cp_size: int) -> Tensor:
    """Megatron lets a pack end early, and takes what follows as one more document."""
    padded = packed.cu_seqlens_q_padded
    boundaries = (packed.cu_seqlens_q if padded is None else padded).to(tokens.device)
    return torch.nn.functional.pad(boundaries, (0, 1), value=tokens.shape[1] * cp_size)

"""The MTP targets and loss in plain operators."""

import torch
from torch import Tensor

from pytriton_ops.losses.mtp.problem import BackwardProblem, ForwardProblem, TargetsProblem
from pytriton_ops.losses.packing import Sharding, is_malformed
from pytriton_ops.runtime.groups import all_gather
from pytriton_ops.runtime.problem import arithmetic_dtype


def targets(
    problem: TargetsProblem, labels: Tensor, loss_mask: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    sharding, depth = problem.sharding, problem.depth
    rows, device = labels.shape[0], labels.device
    length, total = sharding.length, sharding.global_length
    # A label and its mask bit share a word, so that one collective carries both.
    words = (2 * labels.long() + (loss_mask != 0)).contiguous()
    if problem.group_name:
        words = all_gather(words, problem.group_name)
    words = words.view(sharding.ranks, rows, length).transpose(0, 1).reshape(rows, total)

    position = torch.arange(total, device=device)
    start, end = torch.zeros_like(position), torch.full_like(position, total)
    malformed = torch.zeros((), dtype=torch.bool, device=device)
    if cu_seqlens is not None:
        malformed = is_malformed(cu_seqlens, sharding)
        boundaries = cu_seqlens.long().contiguous()
        document = torch.searchsorted(boundaries, position, right=True)
        document = document.clamp(1, len(boundaries) - 1)
        start = start.where(malformed, boundaries[document - 1])
        end = end.where(malformed, boundaries[document])

    stored_at = _zigzag_places(position, start, end, sharding) if sharding.zigzag else position
    ahead = position + torch.arange(depth + 1, device=device)[:, None]
    shifted = words[:, stored_at[ahead.clamp(max=total - 1)]].transpose(0, 1)
    shifted = shifted.where(((ahead < end) & ~malformed)[:, None], 0)
    counts = (shifted & 1).sum((1, 2)).masked_fill(malformed, -1)

    own = stored_at.argsort()[sharding.rank * length : (sharding.rank + 1) * length]
    shifted = shifted[1:, :, own].contiguous()
    return (shifted >> 1).to(labels.dtype), (shifted & 1).bool(), counts


def forward(
    problem: ForwardProblem,
    losses: list[Tensor],
    mask: Tensor,
    counts: Tensor,
    main_count: Tensor | None,
    factor: float,
) -> tuple[Tensor, Tensor]:
    dtype = arithmetic_dtype(problem.dtype)
    stacked = torch.stack(losses).view(mask.shape)
    means = stacked.where(mask, 0).sum((1, 2), dtype=dtype) / _divisors(counts, dtype)
    loss = factor / len(counts) * means.sum()
    return loss if main_count is None else loss * main_count, means.detach()


def backward(
    problem: BackwardProblem,
    loss_grad: Tensor,
    mask: Tensor,
    counts: Tensor,
    main_count: Tensor | None,
    factor: float,
) -> tuple[Tensor]:
    scale = loss_grad * (factor / len(counts)) / _divisors(counts, loss_grad.dtype)
    if main_count is not None:
        scale = scale * main_count
    grad = scale[:, None, None].where(mask | (counts < 0)[:, None, None], 0)
    return (grad.to(problem.dtype).contiguous(),)


def _zigzag_places(position: Tensor, start: Tensor, end: Tensor, sharding: Sharding) -> Tensor:
    """Where each position of a row lies once the ranks' parts are put end to end."""
    chunk_length = (end - start) // sharding.granule
    chunk, offset = (position - start) // chunk_length, (position - start) % chunk_length
    is_second = chunk >= sharding.ranks
    rank = (sharding.granule - 1 - chunk).where(is_second, chunk)
    return rank * sharding.length + start // sharding.ranks + is_second * chunk_length + offset


def _divisors(counts: Tensor, dtype: torch.dtype) -> Tensor:
    return counts.clamp(min=1).to(dtype).masked_fill(counts < 0, torch.nan)

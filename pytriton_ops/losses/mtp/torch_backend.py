"""The MTP targets and loss in torch operators."""

import torch
from torch import Tensor

from pytriton_ops.losses.mtp.problem import BackwardProblem, ForwardProblem, TargetsProblem
from pytriton_ops.losses.packing import Sharding, is_malformed
from pytriton_ops.runtime.floats import Float
from pytriton_ops.runtime.groups import all_gather
from pytriton_ops.runtime.problem import arithmetic_dtype


def targets(
    problem: TargetsProblem, labels: Tensor, loss_mask: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    sharding, depth = problem.sharding, problem.depth
    device = labels.device
    length, total = sharding.length, sharding.global_length
    if problem.ignore_index is not None:
        loss_mask = loss_mask.masked_fill(labels == problem.ignore_index, 0)
    words = 2 * labels.long() + (loss_mask != 0)  # a label and its mask bit
    planes = _of_whole_rows(problem, words, loss_mask.double() if problem.weighted else None)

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
    sources, is_inside = stored_at[ahead.clamp(max=total - 1)], (ahead < end) & ~malformed
    shifted, *weights = (
        plane[:, sources].transpose(0, 1).where(is_inside[:, None], 0) for plane in planes
    )
    mask = weights[0].float() if weights else (shifted & 1).bool()
    counts = mask.sum((1, 2)).masked_fill(malformed, torch.nan if problem.weighted else -1)

    own = stored_at.argsort()[sharding.rank * length : (sharding.rank + 1) * length]
    shifted = (shifted[1:, :, own] >> 1).to(labels.dtype)
    return shifted.contiguous(), mask[1:, :, own].contiguous(), counts


def _of_whole_rows(problem: TargetsProblem, words: Tensor, weights: Tensor | None) -> list[Tensor]:
    """Each with the ranks' parts end to end. One collective carries both."""
    if not problem.group_name:
        return [words] if weights is None else [words, weights]
    planes = [words] if weights is None else [words, weights.view(torch.int64)]
    gathered = all_gather(torch.stack(planes, -1).contiguous(), problem.group_name)
    whole = gathered.view(problem.ranks, *words.shape, len(planes)).transpose(0, 1).flatten(1, 2)
    words, *bits = whole.unbind(-1)
    return [words, *(each.view(torch.float64) for each in bits)]


def forward(
    problem: ForwardProblem,
    losses: list[Tensor],
    mask: Tensor,
    counts: Tensor,
    main_count: Tensor | None,
    factor: Float,
) -> tuple[Tensor, Tensor]:
    dtype = arithmetic_dtype(problem.dtype)
    stacked = torch.stack(losses).view(mask.shape).to(dtype)
    means = (stacked.where(mask != 0, 0) * mask).sum((1, 2)) / _divisors(counts, dtype)
    loss = factor / len(counts) * means.sum()
    return loss if main_count is None else loss * main_count, means.detach()


def backward(
    problem: BackwardProblem,
    loss_grad: Tensor,
    mask: Tensor,
    counts: Tensor,
    main_count: Tensor | None,
    factor: Float,
) -> tuple[Tensor]:
    scale = loss_grad * (factor / len(counts)) / _divisors(counts, loss_grad.dtype)
    if main_count is not None:
        scale = scale * main_count
    grad = (scale[:, None, None] * mask).where((mask != 0) | _is_poisoned(counts)[:, None, None], 0)
    return (grad.to(problem.dtype).contiguous(),)


def _zigzag_places(position: Tensor, start: Tensor, end: Tensor, sharding: Sharding) -> Tensor:
    """Where each position of a row lies once the ranks' parts are put end to end."""
    chunk_length = (end - start) // sharding.granule
    chunk, offset = (position - start) // chunk_length, (position - start) % chunk_length
    is_second = chunk >= sharding.ranks
    rank = (sharding.granule - 1 - chunk).where(is_second, chunk)
    return rank * sharding.length + start // sharding.ranks + is_second * chunk_length + offset


def _divisors(counts: Tensor, dtype: torch.dtype) -> Tensor:
    return counts.masked_fill(counts == 0, 1).to(dtype).masked_fill(_is_poisoned(counts), torch.nan)


def _is_poisoned(counts: Tensor) -> Tensor:
    """By malformed boundaries."""
    return counts.isnan() if counts.is_floating_point() else counts < 0

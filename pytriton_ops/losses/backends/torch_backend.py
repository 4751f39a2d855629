"""The losses in plain torch operators, for any device and for float64."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pytriton_ops.losses.backends.interface import (
    RouterBatch,
    RouterForward,
    arithmetic_dtype,
    gather_rows,
)
from pytriton_ops.losses.packing import Sharding, is_malformed
from pytriton_ops.losses.router.running_counts import RunningCounts


class TorchBackend:
    def router_forward(
        self,
        batch: RouterBatch,
        topk: int,
        aux_coeff: float,
        group: dist.ProcessGroup | None,
        running: RunningCounts | None,
    ) -> RouterForward:
        logits, valid, ids, misplaced = _router_inputs(batch)
        experts = logits.shape[1]

        # A stable sort gives ties to the lower index, which topk does not promise.
        chosen = logits.sort(dim=1, descending=True, stable=True).indices[:, :topk]
        tally = ids.new_zeros(batch.sequences * experts + 1)
        cells, is_counted = ids[:, None] * experts + chosen, (valid & ~misplaced).long()
        tally.index_add_(0, cells.flatten(), is_counted.repeat_interleave(topk))
        tally[-1:] = misplaced.sum()
        if group is not None:
            dist.all_reduce(tally, group=group)
        counts = tally[:-1].view(batch.sequences, experts).clone()
        nan_if_misplaced = logits.new_ones(()).masked_fill(tally[-1] > 0, torch.nan)

        load = counts
        if running is not None:
            load = running.counts + counts * running.lacks_this_batch
            if running.update:
                running.counts.add_(counts[0])
        total_load = load.sum(1, keepdim=True).clamp(min=1)
        tokens = counts.sum(1, keepdim=True) // topk
        denominator = tokens.clamp(min=1) * (tokens > 0).sum().clamp(min=1)
        per_load = aux_coeff * nan_if_misplaced / denominator / total_load
        per_square = batch.z_coeff * nan_if_misplaced / tokens.sum().clamp(min=1)

        scores, _ = _scores_and_slopes(logits, batch.score_function)
        aux = (scores * (per_load * (experts * load))[ids]).sum(1).where(valid, 0).sum()
        squares = logits.logsumexp(1).square().where(valid, 0).sum() if batch.z_coeff else 0
        weights = (per_load * (experts * load - total_load)).flatten()
        return RouterForward(
            aux * nan_if_misplaced,
            per_square * squares,
            counts,
            torch.cat([weights, 2 * per_square[None]]),
        )

    def router_backward(
        self, batch: RouterBatch, weights: Tensor, aux_grad: Tensor | None, z_grad: Tensor | None
    ) -> Tensor:
        logits, valid, ids, _ = _router_inputs(batch)
        grad = torch.zeros_like(logits)
        if aux_grad is not None:
            scores, slopes = _scores_and_slopes(logits, batch.score_function)
            weight = weights[:-1].view(batch.sequences, -1)[ids]
            grad += aux_grad * scores * slopes * (weight - (scores * weight).sum(1, keepdim=True))
        if z_grad is not None and batch.z_coeff:
            grad += z_grad * weights[-1] * logits.logsumexp(1, keepdim=True) * logits.softmax(1)
        return grad.where(valid[:, None], 0).to(batch.logits.dtype)

    def balance_forward(
        self, probs: Tensor, counts: Tensor, total: Tensor | None, factor: float
    ) -> Tensor:
        dtype = arithmetic_dtype(probs.dtype)
        scale = _balance_scale(total, factor, dtype, probs.device)
        loss = scale * (probs.sum(0, dtype=dtype) * counts.to(dtype)).sum()
        return loss.masked_fill(scale == 0, 0).to(probs.dtype)

    def balance_backward(
        self, loss_grad: Tensor, rows: int, counts: Tensor, total: Tensor | None, factor: float
    ) -> Tensor:
        dtype = arithmetic_dtype(loss_grad.dtype)
        scale = _balance_scale(total, factor, dtype, counts.device) * loss_grad.to(dtype)
        return (scale * counts.to(dtype)).to(loss_grad.dtype).repeat(rows, 1)

    def mtp_targets(
        self,
        labels: Tensor,
        loss_mask: Tensor,
        depth: int,
        cu_seqlens: Tensor | None,
        sharding: Sharding,
        group: dist.ProcessGroup | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, device = labels.shape[0], labels.device
        length, total = sharding.length, sharding.global_length
        # A label and its mask bit share a word, so that one collective carries both.
        words = gather_rows((2 * labels.long() + (loss_mask != 0)).contiguous(), group)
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

    def mtp_forward(
        self,
        losses: Sequence[Tensor],
        mask: Tensor,
        counts: Tensor,
        main_count: Tensor | None,
        factor: float,
    ) -> tuple[Tensor, Tensor]:
        dtype = arithmetic_dtype(losses[0].dtype)
        stacked = torch.stack(tuple(losses)).view(mask.shape)
        means = stacked.where(mask, 0).sum((1, 2), dtype=dtype) / _divisors(counts, dtype)
        loss = factor / len(counts) * means.sum()
        return loss if main_count is None else loss * main_count, means

    def mtp_backward(
        self,
        loss_grad: Tensor,
        mask: Tensor,
        counts: Tensor,
        main_count: Tensor | None,
        factor: float,
        dtype: torch.dtype,
    ) -> Tensor:
        scale = loss_grad * (factor / len(counts)) / _divisors(counts, loss_grad.dtype)
        if main_count is not None:
            scale = scale * main_count
        return scale[:, None, None].where(mask | (counts < 0)[:, None, None], 0).to(dtype)


def _router_inputs(batch: RouterBatch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Widened logits, the valid tokens, ids that are safe to index with, and the ones replaced."""
    logits = batch.logits.to(arithmetic_dtype(batch.logits.dtype)).contiguous()
    valid, ids = batch.valid, batch.sequence_ids
    if valid is None:
        valid = logits.new_ones(len(logits), dtype=torch.bool)
    ids = logits.new_zeros(len(logits), dtype=torch.int64) if ids is None else ids.long()
    safe_ids = ids.clamp(0, batch.sequences - 1)
    return logits, valid, safe_ids, valid & (ids != safe_ids)


def _scores_and_slopes(logits: Tensor, score_function: str) -> tuple[Tensor, Tensor | float]:
    """a / sum(a) and d log(a) / d logit. Normalising log(a) keeps small logits from underflow."""
    if score_function == "softmax":
        return logits.softmax(1), 1.0
    decay = (-logits.abs()).exp()
    negative_part = logits.clamp(max=0)
    negative_part = negative_part - negative_part.amax(1, keepdim=True)
    if score_function == "sigmoid":
        slopes = decay.where(logits > 0, 1) / (1 + decay)
        return (negative_part - decay.log1p()).softmax(1), slopes
    # softplus(x) = exp(min(x, 0)) * rest, and rest tends to 1 as x falls.
    rest_below_zero = (decay.log1p() / decay).where(decay > torch.finfo(decay.dtype).eps, 1)
    rest = rest_below_zero.where(logits < 0, logits + decay.log1p())
    return (0.5 * (negative_part + rest.log())).softmax(1), 0.5 / ((1 + decay) * rest)


def _balance_scale(
    total: Tensor | None, factor: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    if total is None:
        return torch.full((), factor, dtype=dtype, device=device)
    total = total.to(dtype).reshape(())
    return (factor / total / total).masked_fill(total == 0, 0)


def _zigzag_places(position: Tensor, start: Tensor, end: Tensor, sharding: Sharding) -> Tensor:
    """Where each position of a row lies once the ranks' parts are put end to end."""
    chunk_length = (end - start) // sharding.granule
    chunk, offset = (position - start) // chunk_length, (position - start) % chunk_length
    is_second = chunk >= sharding.ranks
    rank = (sharding.granule - 1 - chunk).where(is_second, chunk)
    return rank * sharding.length + start // sharding.ranks + is_second * chunk_length + offset


def _divisors(counts: Tensor, dtype: torch.dtype) -> Tensor:
    return counts.clamp(min=1).to(dtype).masked_fill(counts < 0, torch.nan)

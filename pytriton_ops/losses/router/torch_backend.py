"""The router losses in torch operators."""

from typing import Any

import torch
from torch import Tensor

from pytriton_ops.losses.router.problem import BackwardProblem, ForwardProblem, RouterProblem
from pytriton_ops.losses.router.running_counts import running_counts_for_this_pass
from pytriton_ops.runtime.floats import Float
from pytriton_ops.runtime.groups import all_reduce
from pytriton_ops.runtime.problem import arithmetic_dtype


def forward(
    problem: ForwardProblem,
    logits: Tensor,
    valid: Tensor | None,
    sequence_ids: Tensor | None,
    running_counts: Tensor | None,
    z_coeff: Float,
    aux_coeff: Float,
) -> tuple[Tensor, ...]:
    repeats = 1 if valid is None else valid.flatten()
    logits, valid, ids, misplaced = _batch(problem, logits, valid, sequence_ids)
    experts, topk = problem.experts, problem.topk

    # A stable sort gives ties to the lower index, which topk does not promise.
    ranked = logits.detach().masked_fill(logits.isnan(), torch.inf)
    chosen = ranked.sort(dim=1, descending=True, stable=True).indices[:, :topk]
    cells, is_counted = ids[:, None] * experts + chosen, (valid & ~misplaced).long() * repeats
    tally = ids.new_zeros(problem.sequences * experts)
    tally = tally.index_add(0, cells.flatten(), is_counted.repeat_interleave(topk))
    tally = torch.cat([tally, misplaced.sum()[None]])
    if problem.group_name:
        all_reduce(tally, problem.group_name)
    counts = tally[:-1].view(problem.sequences, experts).clone()
    nan_if_misplaced = logits.new_ones(()).masked_fill(tally[-1] > 0, torch.nan)

    load = counts
    if running := running_counts_for_this_pass(running_counts, problem.grad_enabled):
        load = running.counts + counts
        if running.update:
            running.counts.add_(counts[0])
    total_load = load.sum(1, keepdim=True).clamp(min=1)
    tokens = counts.sum(1, keepdim=True) // topk
    denominator = tokens.clamp(min=1) * (tokens > 0).sum().clamp(min=1)
    per_load = aux_coeff * nan_if_misplaced / denominator / total_load
    per_square = z_coeff * nan_if_misplaced / tokens.sum().clamp(min=1)

    scores, _ = _scores_and_slopes(logits, problem.score_function)
    aux = ((scores * (per_load * (experts * load))[ids]).sum(1) * repeats).where(valid, 0).sum()
    squares: Tensor | int = 0
    if not problem.z_coeff.is_zero:
        squares = (_logsumexp(logits)[:, 0].square() * repeats).where(valid, 0).sum()
    weights = (per_load * (experts * load - total_load)).flatten()
    return (
        aux * nan_if_misplaced,
        per_square * squares,
        counts,
        torch.cat([weights, 2 * per_square[None]]),
    )


def backward(
    problem: BackwardProblem,
    logits: Tensor,
    valid: Tensor | None,
    sequence_ids: Tensor | None,
    weights: Tensor,
    aux_grad: Tensor | None,
    z_grad: Tensor | None,
    **_unused: Any,
) -> tuple[Tensor]:
    repeats = 1 if valid is None else valid.reshape(-1, 1)
    logits, valid, ids, _ = _batch(problem, logits, valid, sequence_ids)
    grad = torch.zeros_like(logits)
    if aux_grad is not None:
        scores, slopes = _scores_and_slopes(logits, problem.score_function)
        weight = weights[:-1].view(problem.sequences, -1)[ids]
        grad = aux_grad * scores * slopes * (weight - (scores * weight).sum(1, keepdim=True))
    if z_grad is not None and problem.has_z_loss:
        grad = grad + z_grad * weights[-1] * _logsumexp(logits) * logits.softmax(1)
    grad = (grad * repeats).where(valid[:, None], 0).view(problem.logits.shape)
    return (grad.to(problem.logits.dtype, copy=True),)


def _batch(
    problem: RouterProblem, logits: Tensor, valid: Tensor | None, ids: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Widened logits, the valid tokens, ids that are safe to index with, and the ones replaced."""
    logits = logits.reshape(-1, problem.experts).to(arithmetic_dtype(logits.dtype)).contiguous()
    if valid is None:
        valid = logits.new_ones(len(logits), dtype=torch.bool)
    else:
        valid = valid.flatten().bool()
        logits = logits.where(valid[:, None], 0)  # or autograd would spread a NaN among them
    ids = logits.new_zeros(len(logits), dtype=torch.int64) if ids is None else ids.flatten().long()
    safe_ids = ids.clamp(0, problem.sequences - 1)
    return logits, valid, safe_ids, valid & (ids != safe_ids)


def _logsumexp(logits: Tensor) -> Tensor:
    """Of each row. As in the kernels, it is NaN where the largest logit is infinite."""
    largest = logits.detach().amax(1, keepdim=True)
    return largest + (logits - largest).logsumexp(1, keepdim=True)


def _scores_and_slopes(logits: Tensor, score_function: str) -> tuple[Tensor, Tensor | float]:
    """a / sum(a) and d log(a) / d logit. Normalising log(a) keeps small logits from underflow."""
    if score_function == "softmax":
        return logits.softmax(1), 1.0
    # One condition picks every branch, so that autograd's derivative is right at 0 too.
    is_negative = logits < 0
    decay = logits.where(is_negative, -logits).exp()
    negative_part = logits.where(is_negative, 0)
    negative_part = negative_part - negative_part.amax(1, keepdim=True)
    if score_function == "sigmoid":
        slopes = decay.where(~is_negative, 1) / (1 + decay)
        return (negative_part - decay.log1p()).softmax(1), slopes
    # softplus(x) = exp(min(x, 0)) * rest, and rest tends to 1 as x falls.
    not_tiny = decay.clamp(min=torch.finfo(decay.dtype).eps ** 2)
    rest = (not_tiny.log1p() / not_tiny).where(is_negative, logits + decay.log1p())
    return (0.5 * (negative_part + rest.log())).softmax(1), 0.5 / ((1 + decay) * rest)

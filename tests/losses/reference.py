"""The losses as their definitions read: float64, unsharded, with gradients from autograd."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch

from tests.support.accuracy import wide

# What fp32 may lose over a token's exponentials, their sum, and a sum over tokens: 32 roundings.
FP32_ERROR = 32 * 2.0**-24

A, B = [math.log(3), 0.0], [0.0, math.log(3)]  # tokens that score [3/4, 1/4] and [1/4, 3/4]
AAAB_AUX, AAAB_AUX_GRAD, AAAB_Z = 1.125, [[0.046875, -0.046875]] * 4, 1.921812
AAAB_Z_GRAD = [[0.519860, 0.173287]] * 3 + [[0.173287, 0.519860]]


def tokens(*rows, device="cuda"):
    return torch.tensor(rows, device=device, requires_grad=True)


def random_logits(*shape, dtype=torch.float32, seed=0, device="cuda"):
    """Some experts are favoured, as in an unbalanced router."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator) + torch.randn(shape[-1], generator=generator)
    return values.to(dtype).to(device).requires_grad_()


def random_integers(bound, *shape, seed=0, device="cuda"):
    return torch.randint(bound, shape, generator=torch.Generator().manual_seed(seed)).to(device)


def assert_close(actual, expected):
    """Each element is within one rounding to its dtype, plus fp32's error on the largest one."""
    expected = wide(torch.as_tensor(expected, dtype=torch.float64))
    assert actual.shape == expected.shape
    if not expected.any():
        assert not actual.any(), "expected exact zeros"
        return
    limits = torch.finfo(actual.dtype)
    bound = limits.eps / 2 * (expected.abs() + limits.tiny) + FP32_ERROR * expected.abs().max()
    assert (expected.abs() > 8 * bound).any(), "zeros would nearly pass"
    excess = ((wide(actual) - expected).abs() / bound).nan_to_num(math.inf).max()
    assert excess <= 1, f"the worst error is {excess:.3g} times its bound"


def scores_of(logits, score_function):
    if score_function == "softmax":
        return logits.softmax(-1)
    softplus = logits.exp().log1p()
    unscaled = logits.sigmoid() if score_function == "sigmoid" else softplus.sqrt()
    return unscaled / unscaled.sum(-1, keepdim=True)


def counts_of(logits, topk):
    counts = [0] * logits.shape[-1]
    for row in logits.tolist():
        for expert in sorted(range(len(row)), key=lambda e, row=row: (-row[e], e))[:topk]:
            counts[expert] += 1
    return torch.tensor(counts)


class Router(NamedTuple):
    aux: torch.Tensor
    z: torch.Tensor
    counts: torch.Tensor
    aux_grad: torch.Tensor
    z_grad: torch.Tensor


def router(
    logits,
    topk,
    *,
    aux_coeff,
    z_coeff=0.0,
    score_function="softmax",
    valid=None,
    sequence_ids=None,
    num_sequences=None,
    earlier_counts=0,
):
    x = wide(logits).requires_grad_()
    valid = torch.ones(x.shape[:-1], dtype=torch.bool) if valid is None else valid.cpu()
    if sequence_ids is None:
        sequences = [x[valid]]
    else:
        sequences = [x[valid & (sequence_ids.cpu() == i)] for i in range(num_sequences)]
    counts = torch.stack([counts_of(rows, topk) for rows in sequences])
    losses = [
        x.shape[-1] * (load.double() / load.sum() * scores_of(rows, score_function).mean(0)).sum()
        for rows, load in zip(sequences, counts + earlier_counts, strict=True)
        if len(rows)
    ]
    aux = aux_coeff * torch.stack(losses).mean()
    z = z_coeff * x[valid].logsumexp(-1).square().mean()
    grads = [torch.autograd.grad(loss, x)[0] for loss in (aux, z)]
    return Router(aux.detach(), z.detach(), counts[0] if sequence_ids is None else counts, *grads)


def targets(labels, mask, depth, boundaries=None, weighted=False):
    """Labels and masks of depths 1 to `depth`, one document at a time."""
    labels, mask = labels.cpu(), mask.cpu().float() if weighted else mask.cpu() != 0
    shifted = [torch.zeros(depth, *t.shape, dtype=t.dtype) for t in (labels, mask)]
    for start, end in pairwise(boundaries or [0, labels.shape[1]]):
        for shift in range(1, min(depth + 1, end - start)):
            for source, target in zip((labels, mask), shifted, strict=True):
                target[shift - 1, :, start : end - shift] = source[:, start + shift : end]
    return shifted


def positions_of_rank(boundaries, layout, rank, ranks):
    everything = torch.arange(boundaries[-1])
    if layout == "contiguous":
        return everything.view(ranks, -1)[rank]
    chunks = [everything[a:b].view(2 * ranks, -1) for a, b in pairwise(boundaries) if b > a]
    return torch.cat([document[[rank, -1 - rank]].flatten() for document in chunks])

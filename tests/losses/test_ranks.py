"""Tokens split over ranks give the unsharded results."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pytriton_ops import (
    LossScale,
    attach_loss,
    mtp_loss,
    mtp_targets,
    router_losses,
    sequence_ids_from_cu_seqlens,
)
from tests.losses import reference
from tests.losses.reference import A, B, assert_close, random_integers, random_logits, tokens
from tests.support.accuracy import assert_same_bits
from tests.support.processes import run_ranks

GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
LAYOUTS = ["zigzag", "contiguous"]


def on_ranks(ranks, *checks):
    """Starting ranks is the slow part, so one set of them makes several checks."""
    run_ranks(_run_checks, ranks, checks)


def _run_checks(rank, ranks, checks):
    for check, *arguments in checks:
        check(rank, ranks, *arguments)


def collectives(function, *arguments, **keywords):
    """The function's result, and the dtype of each collective that it entered."""
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduces,
        mock.patch.object(dist, GATHER, wraps=getattr(dist, GATHER)) as gathers,
    ):
        result = function(*arguments, **keywords)
    return result, [call.args[0].dtype for call in reduces.call_args_list + gathers.call_args_list]


def summed(tensor):
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total


def router_rows_match(rank, ranks, backend, experts, dtype, score_function, by_sequence):
    logits, valid = random_logits(101, experts, dtype=dtype), random_integers(4, 101) > 0
    ids = random_integers(8, 101, seed=1)
    options = {"aux_coeff": 64.0, "z_coeff": 1.0, "score_function": score_function}

    def losses(rows, **more):
        part = logits.detach()[rows].requires_grad_()
        if by_sequence:
            more.update(sequence_ids=ids[rows], num_sequences=8)
        result = router_losses(part, 2, valid=valid[rows], backend=backend, **options, **more)
        return result, torch.autograd.grad(result.aux + result.z, part)[0]

    whole, whole_grad = losses(slice(None))
    rows = [slice(0, 37), slice(37, 37), slice(37, None)][rank]  # uneven, and one is empty
    (share, grad), dtypes = collectives(losses, rows, group=dist.group.WORLD)
    assert dtypes == [torch.int64]
    assert torch.equal(share.tokens_per_expert, whole.tokens_per_expert)
    assert_close(summed(share.aux), whole.aux)
    assert_close(summed(share.z), whole.z)
    assert whole_grad.any()
    assert_same_bits(grad, whole_grad[rows])


def a_bad_id_shows_on_every_rank(rank, ranks, backend):
    ids = torch.tensor([0, 8 * (rank == 1)], device="cuda")
    options = {"sequence_ids": ids, "num_sequences": 8, "group": dist.group.WORLD}
    assert router_losses(tokens(A, B), 1, aux_coeff=1, backend=backend, **options).aux.isnan()


def running_counts_are_the_groups(rank, ranks, backend):
    running = torch.zeros(2, dtype=torch.int64, device="cuda")
    options = {"running_counts": running, "group": dist.group.WORLD, "backend": backend}
    for length in 6, 2:
        assert_close(
            summed(router_losses(tokens(*[A] * length), 1, aux_coeff=1, **options).aux), 1.5
        )
    assert running.tolist() == [8 * ranks, 0]


def targets_match(rank, ranks, backend, layout, packed):
    # Some documents are empty, and the depth reaches past several chunks.
    boundaries = [2 * ranks * n for n in ([0, 1, 1, 6, 8, 60] if packed else [0, 2])]
    labels, mask = (
        random_integers(999, 2, boundaries[-1]),
        random_integers(4, 2, boundaries[-1]) > 0,
    )
    own = reference.positions_of_rank(boundaries, layout, rank, ranks)
    cu_seqlens = torch.tensor(boundaries, dtype=torch.int32, device="cuda") if packed else None
    group = {"cp_group": dist.group.WORLD, "cp_layout": layout}

    local = [tensor.cpu()[:, own].cuda() for tensor in (labels, mask)]
    targets, dtypes = collectives(
        mtp_targets, *local, 5, cu_seqlens=cu_seqlens, backend=backend, **group
    )
    expected_labels, expected_mask = reference.targets(labels, mask, 5, boundaries)
    assert len(dtypes) == 1
    assert torch.equal(targets.labels.cpu(), expected_labels[..., own])
    assert torch.equal(targets.mask.cpu(), expected_mask[..., own])
    assert targets.counts.tolist() == expected_mask.sum((1, 2)).tolist()
    assert targets.main_count == mask.sum()

    weights = random_integers(9, *mask.shape) / 4  # whose sums are exact
    options = {"cu_seqlens": cu_seqlens, "weighted": True, "backend": backend, **group}
    targets, dtypes = collectives(mtp_targets, local[0], weights.cpu()[:, own].cuda(), 5, **options)
    _, expected_weights = reference.targets(labels, weights, 5, boundaries, weighted=True)
    assert len(dtypes) == 1
    assert torch.equal(targets.labels.cpu(), expected_labels[..., own])
    assert torch.equal(targets.mask.cpu(), expected_weights[..., own])
    assert targets.counts.tolist() == expected_weights.sum((1, 2)).tolist()
    if packed:
        ids = torch.arange(5).repeat_interleave(torch.tensor(boundaries).diff())
        given = sequence_ids_from_cu_seqlens(cu_seqlens, len(own), check=True, **group)
        assert torch.equal(given.cpu(), ids[own])


def test_three_ranks(any_backend):
    on_ranks(
        3,
        (router_rows_match, any_backend, 256, torch.bfloat16, "softmax", False),
        (router_rows_match, any_backend, 3, torch.float16, "sigmoid", False),
        (router_rows_match, any_backend, 60, torch.float32, "sqrtsoftplus", True),
        (a_bad_id_shows_on_every_rank, any_backend),
        (running_counts_are_the_groups, any_backend),
        *[(targets_match, any_backend, way, packed) for way in LAYOUTS for packed in (False, True)],
    )


def finished_gradient(grad, per_token, token_count, ranks):
    """As Megatron ends a step: a mean over the ranks, or a sum over the step's token count."""
    return grad / (token_count if per_token else ranks)


def router_gradient_in_a_trainer(rank, ranks, backend, per_token):
    logits, scale = tokens(A, [A, B][rank]), LossScale("moe", "cuda")
    scale.update(cp_size=ranks, per_token=per_token)
    aux, z, counts = router_losses(
        logits, 1, aux_coeff=1, z_coeff=1, group=dist.group.WORLD, backend=backend
    )
    attach_loss(logits * 0, (aux + z) * (counts.sum() if per_token else 1), scale).sum().backward()
    assert_close(summed(aux), reference.AAAB_AUX)
    assert_close(summed(z), reference.AAAB_Z)
    expected = torch.tensor(reference.AAAB_AUX_GRAD) + torch.tensor(reference.AAAB_Z_GRAD)
    assert_close(finished_gradient(logits.grad, per_token, 4, ranks), expected.chunk(2)[rank])


def mtp_gradient_in_a_trainer(rank, ranks, backend, per_token):
    # Of four tokens only the last counts. Rank 0 holds it, but rank 1 predicts it, from position 2.
    mask = torch.tensor([[0, rank == 0]], device="cuda")
    targets = mtp_targets(
        mask, mask, 1, cp_group=dist.group.WORLD, cp_layout="zigzag", backend=backend
    )
    losses, scale = torch.ones(1, 1, 2, device="cuda", requires_grad=True), LossScale("mtp", "cuda")
    scale.update(cp_size=ranks, per_token=per_token)
    factor = 1.0 if per_token else ranks
    loss = mtp_loss(losses, targets, factor, per_token=per_token, backend=backend).loss
    attach_loss(losses * 0, loss, scale).sum().backward()
    assert finished_gradient(losses.grad, per_token, 1, ranks).tolist() == [[[0, rank == 1]]]


def padded_documents(rank, ranks, backend):
    pad = -1
    labels = torch.tensor([[11, 12, 13, pad, 21, 22, 23, 24, 25, pad, pad, pad]], device="cuda")
    local = labels[:, [[0, 3, 4, 5, 10, 11], [1, 2, 6, 7, 8, 9]][rank]]
    options = {"cp_group": dist.group.WORLD, "cp_layout": "zigzag", "backend": backend}

    def targets_for(*boundaries, **more):
        cu_seqlens = torch.tensor(boundaries, device="cuda")
        return mtp_targets(local, local != pad, 1, cu_seqlens=cu_seqlens, **{**options, **more})

    targets = targets_for(0, 4, 12)
    expected = [[12, pad, 22, 23, pad, pad], [13, pad, 24, 25, pad, pad]][rank]
    assert targets.labels.where(targets.mask, pad).flatten().tolist() == expected
    assert targets.counts.tolist() == [6]

    assert targets_for(0, 2, 12).counts.tolist() == [-1]
    with pytest.raises(ValueError, match=r"cu_seqlens\[1\] is 2; expected a multiple of 4"):
        targets_for(0, 2, 12, check=True)
    with pytest.raises(ValueError, match="cp_layout is None; expected 'zigzag' or 'contiguous'"):
        targets_for(0, 4, 12, cp_layout=None)
    with pytest.raises(ValueError, match="5 tokens a row; 'zigzag' expects an even number"):
        mtp_targets(local[:, :5], local[:, :5], 1, **options)


def test_two_context_parallel_ranks(any_backend):
    trainers = router_gradient_in_a_trainer, mtp_gradient_in_a_trainer
    on_ranks(
        2,
        (padded_documents, any_backend),
        *[(check, any_backend, per_token) for check in trainers for per_token in (False, True)],
    )


def compiled_with_a_group(rank, ranks):
    def losses(logits, labels):
        group = dist.group.WORLD
        targets = mtp_targets(labels, labels, 1, cp_group=group, cp_layout="zigzag")
        return router_losses(logits, 1, aux_coeff=1.0, group=group).aux, targets.labels

    logits, labels = (
        tokens(A, [A, B][rank]),
        torch.tensor([[[1, 4]], [[2, 3]]][rank], device="cuda"),
    )
    aux, shifted = torch.compile(losses, fullgraph=True, backend="aot_eager")(logits, labels)
    aux.backward()
    assert_close(logits.grad, reference.AAAB_AUX_GRAD[:2])
    assert shifted.flatten().tolist() == [[2, 0], [3, 4]][rank]


def test_compiled_with_a_group():
    on_ranks(2, (compiled_with_a_group,))

"""What the kernels launch, move and compile."""

from unittest import mock

import pytest
import torch

import pytriton_ops as ops
from pytriton_ops.runtime import launch
from tests.losses import steps
from tests.losses.reference import random_integers, random_logits
from tests.support.device import record


def recorded(loss_of, inputs):
    """The work of the forward, then of the backward. Torch's operators must have no part in it."""
    ones = torch.ones((), device="cuda")
    with record() as forward:
        losses = loss_of()
    with record() as backward:
        torch.autograd.grad(losses, inputs, [ones] * len(losses))
    assert forward.torch_ops == backward.torch_ops == []
    return forward, backward


@pytest.mark.parametrize("used", [1, 2])
def test_router_launches(backend, used):
    logits, valid = random_logits(50, 256, dtype=torch.bfloat16), random_integers(4, 50) > 0
    running = torch.zeros(256, dtype=torch.int64, device="cuda")
    options = {"valid": valid, "running_counts": running, "backend": backend}
    forward, backward = recorded(
        lambda: ops.router_losses(logits, 8, aux_coeff=1, z_coeff=1, **options)[:used], logits
    )
    assert forward.kernel_names == ["router_tally", "router_finish"]
    assert backward.kernel_names == ["router_backward"]


def test_sequence_launches(backend):
    logits, options = random_logits(50, 8), {"sequence_ids": random_integers(3, 50)}
    with record() as work:
        aux, *_ = ops.router_losses(
            logits, 2, aux_coeff=1, num_sequences=3, backend=backend, **options
        )
    assert work.kernel_names == ["sequence_count", "sequence_weigh", "sequence_finish"]
    assert len(work.torch_ops) == 1  # zeroing the counts

    ones = torch.ones((), device="cuda")
    with record() as work:
        torch.autograd.grad(aux, logits, ones)
    assert (work.kernel_names, work.torch_ops) == (["router_backward"], [])


def test_balance_launches(backend):
    probs, counts = random_logits(50, 32), random_integers(9, 32)
    forward, backward = recorded(
        lambda: [ops.fused_moe_aux_loss(probs, counts, 50, 32, 2, 1.0, backend=backend)], probs
    )
    assert forward.kernel_names == ["balance_sum", "balance_finish"]
    assert backward.kernel_names == ["balance_backward"]


def test_mtp_launches(backend):
    labels, cu_seqlens = random_integers(9, 1, 50), torch.tensor([0, 9, 20, 50], device="cuda")
    mask = labels != 0
    with record() as work:
        targets = ops.mtp_targets(labels, mask, 10, cu_seqlens=cu_seqlens, backend=backend)
    assert (work.kernel_names, work.torch_ops) == (["mtp_pack", "mtp_shift"], [])

    losses = [random_logits(1, 50) for _ in range(10)]
    forward, backward = recorded(lambda: ops.mtp_loss(losses, targets, backend=backend)[:1], losses)
    assert forward.kernel_names == ["mtp_sum", "mtp_finish"]
    assert backward.kernel_names == ["mtp_backward"]


@pytest.mark.simulator
def test_router_traffic(backend):
    logits = random_logits(8192, 256, dtype=torch.bfloat16)
    forward, backward = recorded(
        lambda: ops.router_losses(logits, 8, aux_coeff=1, z_coeff=1, backend=backend)[:2], logits
    )
    moved = sum(
        each.bytes_read + each.bytes_written for each in forward.launches + backward.launches
    )
    assert 1 <= moved / (3 * logits.nbytes) <= 1.10


@pytest.mark.simulator
def test_a_block_adds_a_sequences_counts_to_global_memory_once(backend):
    logits, ids = random_logits(4096, 8), torch.arange(4096, device="cuda") // 2048
    with record() as work:
        ops.router_losses(
            logits, 2, aux_coeff=1, sequence_ids=ids, num_sequences=2, backend=backend
        )
    counting = work.launches[0]
    assert counting.requested_bytes_written == counting.grid[0] * (8 + 1) * 8


def test_a_new_batch_size_compiles_nothing(backend):
    steps.step(backend, steps.make_inputs(48))
    with mock.patch.object(launch._C, "Kernel", side_effect=AssertionError("a kernel was loaded")):
        for length in 16, 17, 300:
            steps.step(backend, steps.make_inputs(length))

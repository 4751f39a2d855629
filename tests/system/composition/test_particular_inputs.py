"""Inputs that the table cannot make."""

import pytest
import torch
from torch.distributed import _functional_collectives as collectives

from pytriton_ops import check_indices, fused_moe_aux_loss, rms_norm, router_losses
from tests.losses import reference
from tests.support.processes import run_ranks
from tests.system.composition import tensors


def pass_results_of_collectives(rank, world_size):
    def summed(value):
        total = collectives.all_reduce(value.cuda(), "sum", torch.distributed.group.WORLD)
        assert isinstance(total, collectives.AsyncCollectiveTensor)
        return total

    for backend in "cuda", "triton":
        probs = torch.full((12, 8), 1 / 8, device="cuda", requires_grad=True)
        counts = torch.full((8,), 3, device="cuda")
        loss = fused_moe_aux_loss(
            probs, counts, summed(torch.tensor(6)), 8, 2, 1.0, backend=backend
        )
        (grad,) = torch.autograd.grad(loss, probs, summed(torch.tensor(rank + 1.0)))
        reference.assert_close(loss, 1.0)
        reference.assert_close(grad + 0, torch.full((12, 8), 3 * 3 * 8 / (2 * 12**2)))

        valid = summed(torch.arange(12) % 6 == rank)
        logits = reference.random_logits(12, 8)
        found = router_losses(logits, 2, aux_coeff=1.0, valid=valid, backend=backend)
        assert found.tokens_per_expert.sum() == 2 * 4


def test_results_of_collectives_that_are_still_running():
    run_ranks(pass_results_of_collectives, 2)


def test_the_zero_gradient_of_a_step_function(any_backend):
    x = torch.ones(4, 8, device="cuda", requires_grad=True)
    rms_norm(x, backend=any_backend).sgn().sum().backward()
    assert x.grad.tolist() == [[0] * 8] * 4


@pytest.mark.parametrize(
    "wrap", [tensors.with_negative_bit, tensors.as_tagged, collectives.AsyncCollectiveTensor]
)
def test_check_indices_reads_other_kinds_of_tensor(wrap):
    indices = wrap(torch.tensor([3, 7], device="cuda"))
    check_indices(indices, 8)
    with pytest.raises(IndexError, match=r"indices\[1\] is 7"):
        check_indices(indices, 7)

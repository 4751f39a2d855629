"""Rank 0's batch has an image and rank 1's has none, so only rank 0 needs the vision encoder."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from pytriton_ops import keep_in_graph
from tests.losses.reference import assert_close, random_logits
from tests.support.processes import run_ranks


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decoder = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.cuda()

    def forward(self, text, image, remedy=None):
        if image is not None:
            text = text + self.encoder(image)
        elif remedy == "keep parameters":
            text = keep_in_graph(text, self.encoder.parameters())
        elif remedy == "keep dummy features":
            text = keep_in_graph(text, self.encoder(torch.zeros_like(text)))
        elif remedy == "drop dummy features":
            self.encoder(torch.zeros_like(text))
        return self.decoder(text).square().sum()


def batch_of(rank):
    image = random_logits(3, 4, seed=9).detach() if rank == 0 else None
    return random_logits(3, 4, seed=rank).detach(), image


def train(rank, ranks, wrapper, remedy, patience):
    """The averaged gradients. A rank that waits in vain for `patience` seconds raises."""
    model = Model()
    for each in range(ranks):  # so that nothing slow happens for the first time below
        model(*batch_of(each)).backward()
    model.zero_grad()
    if wrapper == "ddp":
        group = dist.new_group()
        wrapped = DistributedDataParallel(model, process_group=group)
    else:
        group = dist.new_group()
        mesh = DeviceMesh.from_group(group, "cuda")
        for unit in model.encoder, model:
            wrapped = fully_shard(unit, mesh=mesh)
            wrapped.set_force_sum_reduction_for_comms(True)  # gloo has no average
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=patience), group)

    try:
        wrapped(*batch_of(rank), remedy).backward()
    except RuntimeError as error:
        return str(error)
    grads = [parameter.grad for parameter in model.parameters()]
    return [grad.to_local() if hasattr(grad, "to_local") else grad for grad in grads]


@pytest.mark.parametrize(
    ("wrapper", "remedy"), [("ddp", "keep parameters"), ("fsdp2", "keep dummy features")]
)
def test_both_ranks_finish_with_the_average_gradient(wrapper, remedy):
    model = Model()
    ((model(*batch_of(0)) + model(*batch_of(1))) / 2).backward()
    for rank, grads in enumerate(run_ranks(train, 2, wrapper, remedy, 120)):
        assert isinstance(grads, list), grads
        for grad, parameter in zip(grads, model.parameters(), strict=True):
            assert_close(
                grad, parameter.grad if wrapper == "ddp" else parameter.grad.chunk(2)[rank]
            )


@pytest.mark.parametrize(("wrapper", "remedy"), [("ddp", None), ("fsdp2", "drop dummy features")])
def test_without_the_call_the_rank_with_the_image_waits_in_vain(wrapper, remedy):
    outcome = run_ranks(train, 2, wrapper, remedy, 3)[0]
    assert isinstance(outcome, str) and "Timed out" in outcome, outcome

"""Ranks that share out the same rows get the bits of one rank, under DDP, FSDP2 and DTensor.

Starting the ranks costs more than a scenario does, so the scenarios are subtests of one test.
"""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from pytriton_ops import ExactSum, RMSNorm, finish_exact_weight_grads, rms_norm
from tests.norm.exact.rational import HIDDEN, wild
from tests.support.accuracy import assert_same_bits
from tests.support.processes import run_ranks

ROWS = 90
UNEVEN = [slice(0, 50), slice(50, 51), slice(0, 0), slice(51, ROWS)]  # of each rank


def rows(seed=0):
    x = torch.randn(ROWS, HIDDEN, generator=torch.Generator().manual_seed(seed))
    return x.cuda(), wild(ROWS, lowest=-30, highest=30, seed=seed).cuda()


def exact_sum(x, dy, backend=None):
    total = ExactSum(HIDDEN, device="cuda")
    weight = torch.ones(HIDDEN, device="cuda", dtype=x.dtype, requires_grad=True)
    rms_norm(x, weight, weight_grad_into=total, backend=backend).backward(dy)
    return total


class Pair(nn.Module):
    """An exact norm beside an ordinary one, whose gradient the trainer must still reduce."""

    def __init__(self):
        super().__init__()
        self.exact, self.plain = RMSNorm(HIDDEN, exact_weight_grad=True), RMSNorm(HIDDEN)

    def forward(self, x):
        return self.exact(x) + self.plain(x)


# A scenario runs on every rank, and yields pairs of tensors that must have the same bits.


def all_reduce_of_uneven_and_empty_shares(rank):
    x, dy = rows()
    for backend in ("cuda", "triton", "torch"):
        total = exact_sum(x[UNEVEN[rank]], dy[UNEVEN[rank]], backend)
        total.all_reduce()
        yield total.value(), exact_sum(x, dy, backend).value()


def infinities_cross_ranks(rank):
    x, dy = torch.ones(2, 1, HIDDEN, device="cuda")
    dy[0, 0] = [1, torch.inf, 1, 1][rank]
    dy[0, 1] = [1, torch.inf, 1, -torch.inf][rank]
    total = exact_sum(x, dy)
    total.all_reduce()
    found = total.value()[:3].nan_to_num(nan=-1, posinf=-2).round()
    yield found, torch.tensor([-2.0, -1.0, 4.0])


def two_averaged_steps(rank, model, pair, dtype=torch.float32):
    """In two microbatches each, which are both reduced."""
    for step in range(2):
        x, dy = (tensor.to(dtype) for tensor in rows(step))
        model.zero_grad()
        for part in torch.arange(ROWS)[UNEVEN[rank]].tensor_split(2):
            model(x[part]).backward(dy[part])
        finish_exact_weight_grads(model, dist.group.WORLD, scale=1 / 4)
        exact, plain = (
            gradient.full_tensor() if hasattr(gradient, "placements") else gradient
            for gradient in (pair.exact.weight.grad, pair.plain.weight.grad)
        )
        assert (exact - plain).norm() < 4 * torch.finfo(dtype).eps * exact.norm()
        yield exact.clone(), exact_sum(x, dy).value() / 4  # it may be a view of DDP's bucket


def ddp(rank):
    for options in ({}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}):
        model = nn.parallel.DistributedDataParallel(Pair(), **options)
        yield from two_averaged_steps(rank, model, model.module)


def fsdp(rank):
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    for shape, dtype in [((4,), torch.float32), ((2, 2), torch.bfloat16)]:
        mesh = init_device_mesh("cuda", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        model = fully_shard(Pair(), mesh=mesh, mp_policy=policy)
        model.set_force_sum_reduction_for_comms(True)  # gloo cannot average
        model.set_reshard_after_backward(dtype == torch.float32)
        yield from two_averaged_steps(rank, model, model, dtype)

    model = fully_shard(Pair(), mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    model.set_force_sum_reduction_for_comms(True)
    yield from two_averaged_steps(rank, model, model)


def sequence_parallel_dtensors(rank):
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

    mesh = init_device_mesh("cuda", (4,))
    norm = RMSNorm(HIDDEN, exact_weight_grad=True)
    parallelize_module(norm, mesh, SequenceParallel(sequence_dim=0))
    for count in (ROWS, 5):  # five rows leave the last rank none
        x, dy = (tensor[:count] for tensor in rows())
        sharded = [distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) for t in (x, dy)]
        norm.zero_grad()
        norm(sharded[0]).backward(sharded[1])
        finish_exact_weight_grads(norm, mesh)
        yield norm.weight.grad.full_tensor(), exact_sum(x, dy).value()


def one_collective_per_group(rank):
    """Under TP without SP, the TP ranks have different heads but the same tokens."""
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    names = ["layer_norm", "q_norm", "k_norm", "final_norm"]
    model = nn.ModuleDict({name: RMSNorm(HIDDEN, exact_weight_grad=True) for name in names})
    for seed, name in enumerate(names):
        x, dy = rows(seed)
        own = UNEVEN[rank] if name[1] == "_" else slice(rank // 2, None, 2)
        if len(x[own]):  # a rank with no rows need not run the norm at all
            model[name](x[own]).backward(dy[own])
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        finish_exact_weight_grads(model, lambda name, _: mesh if name[1] == "_" else mesh["dp"])
    assert [call.kwargs["group"] for call in all_reduce.call_args_list] == mesh.get_all_groups()
    for seed, name in enumerate(names):
        yield model[name].weight.grad, exact_sum(*rows(seed)).value()


def the_ranks_must_be_named(rank):
    norm, (x, dy) = RMSNorm(HIDDEN, exact_weight_grad=True), rows(rank)
    norm(x).backward(dy)
    with pytest.raises(ValueError, match="over is None but there are 4 ranks"):
        finish_exact_weight_grads(norm)
    finish_exact_weight_grads(norm, [])
    yield norm.weight.grad, exact_sum(x, dy).value()


SCENARIOS = [
    all_reduce_of_uneven_and_empty_shares,
    infinities_cross_ranks,
    ddp,
    fsdp,
    sequence_parallel_dtensors,
    one_collective_per_group,
    the_ranks_must_be_named,
]


def on_each_rank(rank, world_size):
    return [list(scenario(rank)) for scenario in SCENARIOS]


def test_four_ranks_get_the_bits_of_one(subtests):
    for scenario, *ranks in zip(SCENARIOS, *run_ranks(on_each_rank, 4), strict=True):
        with subtests.test(scenario.__name__):
            assert all(ranks)
            for actual, expected in (pair for pairs in ranks for pair in pairs):
                assert expected.all()
                assert_same_bits(actual, expected)

"""The module under torch's DDP and FSDP2, and under Megatron's DDP, on two ranks."""

import importlib.util

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytriton_ops import RMSNorm, finish_exact_weight_grads, replace_rmsnorm
from tests.nn.running import HIDDEN, norm_launches, randomised
from tests.norm.inputs import BF16, Worked, assert_equals, normal
from tests.support.accuracy import assert_accurate, reference
from tests.support.device import record
from tests.support.processes import run_ranks

BACKENDS = ("cuda", "triton")


class TwoNorms(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.a, self.b = (RMSNorm(4, Worked.eps, backend=backend) for _ in range(2))

    def forward(self, x, rows_for_b):
        return self.a(x).sum() + self.b(x[:rows_for_b]).sum()


def with_an_idle_norm(rank, world_size):
    gradients = []
    for backend in BACKENDS:
        model = nn.parallel.DistributedDataParallel(TwoNorms(backend))
        for _ in range(2):  # DDP notices a missing gradient only in the next step
            model.zero_grad()
            model(Worked.inputs()[0], rows_for_b=0 if rank else 2).backward()
        gradients.append([weight.grad for weight in model.parameters()])
    return gradients


def test_a_rank_that_gives_a_norm_no_rows():
    for of_rank in run_ranks(with_an_idle_norm, 2):
        for a, b in of_rank:
            assert_equals(a, Worked.dweight)
            assert_equals(b, Worked.dweight, times=0.5)


def exact_under_wrappers(rank, world_size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        fully_shard(model, mesh=init_device_mesh("cuda", (world_size,)))
        model.set_force_sum_reduction_for_comms(True)
        return model

    class Recomputed(RMSNorm):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    x = torch.ones(4, 8, device="cuda", requires_grad=True)
    norm = RMSNorm(8, exact_weight_grad=True)
    in_a_bucket = nn.parallel.DistributedDataParallel(norm, gradient_as_bucket_view=True)
    in_a_bucket(x).sum().backward()
    in_a_bucket(x).sum().backward()  # by now DDP has rebuilt its buckets
    in_a_bucket.zero_grad(set_to_none=False)
    with pytest.raises(RuntimeError, match="changed in place"):
        in_a_bucket(x)

    for wrap in nn.parallel.DistributedDataParallel, sharded:
        for kind in RMSNorm, Recomputed:
            model = wrap(nn.Sequential(kind(8, 0.0, exact_weight_grad=True)))
            optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
            (model(x) * torch.nan).sum().backward()
            with pytest.raises(RuntimeError, match="finish_exact_weight_grads"):
                optimizer.step()
            optimizer.zero_grad()
            for _ in range(3):  # each is reduced, which changes the gradient in place
                model(x).sum().backward()
            finish_exact_weight_grads(model, dist.group.WORLD, scale=1 / world_size)
            optimizer.step()
            (weight,) = model.parameters()
            assert set(getattr(weight, "_local_tensor", weight).tolist()) == {1 - 12}


def test_an_exact_sum_follows_the_gradient_under_ddp_and_fsdp2():
    run_ranks(exact_under_wrappers, 2)


def replacing_after_sharding(rank, world_size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(*[nn.RMSNorm(4, Worked.eps, device="cuda") for _ in range(2)])
    mesh = init_device_mesh("cuda", (world_size,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh).set_force_sum_reduction_for_comms(True)
    assert list(replace_rmsnorm(model).replaced) == ["0", "1"]
    with record() as seen:
        model(Worked.inputs()[0]).sum().backward()
    assert norm_launches(seen) == (2, 2)
    return model[1].weight.grad.to_local()


def test_replacing_in_a_model_that_is_already_sharded():
    assert_equals(torch.cat(run_ranks(replacing_after_sharding, 2)), Worked.dweight)


def under_megatrons_ddp(rank, world_size):
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel()
    config = TransformerConfig(num_layers=1, hidden_size=HIDDEN, num_attention_heads=1)
    # Overlapped reduction insists on a gradient, and starts as soon as it has one.
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, overlap_grad_reduce=True)
    x, dy = (normal(world_size, 2, 6, HIDDEN, dtype=BF16, seed=seed) for seed in (3, 4))
    for backend in BACKENDS:
        norm = RMSNorm(HIDDEN, dtype=BF16, fuse_wgrad_accumulation=True, backend=backend)
        model = DistributedDataParallel(config, ddp_config, randomised(norm))
        for _ in range(2):
            model.zero_grad_buffer()
            with model.no_sync():
                model(x[rank, 0]).backward(dy[rank, 0])
            model(x[rank, 1]).backward(dy[rank, 1])
            model.finish_grad_sync()
            exact = reference(x, norm.weight, dy).dweight
            assert_accurate(norm.weight.main_grad * world_size, exact)

        model.zero_grad_buffer()
        norm.eps, ones = 0.0, torch.ones(4, HIDDEN, device="cuda", dtype=BF16)
        (model(ones).sum() + 100 * norm.weight.sum()).backward()
        model.finish_grad_sync()
        assert norm.weight.main_grad.tolist() == [104] * HIDDEN

    norm = RMSNorm(HIDDEN, 0.0, dtype=BF16, exact_weight_grad=True)
    model = DistributedDataParallel(config, ddp_config, norm)
    for value in torch.nan, 1.0:  # the first step is abandoned
        model.zero_grad_buffer()
        (model(ones) * value).sum().backward()
        model.finish_grad_sync()
    finish_exact_weight_grads(norm, [])
    assert norm.weight.main_grad.tolist() == [4] * HIDDEN
    dist.barrier()


@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
def test_main_grad_under_megatrons_ddp():
    run_ranks(under_megatrons_ddp, 2)

"""Ranks that have fewer rows than others, or none. The layout matrix trains on such batches too."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from pytriton_ops import RMSNorm, finish_exact_weight_grads
from tests.norm.inputs import Worked
from tests.support.accuracy import assert_accurate, reference
from tests.support.processes import run_ranks

X, WEIGHT, DWEIGHT = map(torch.tensor, (Worked.x, Worked.weight, Worked.dweight))


class TwoNorms(nn.Module):
    def __init__(self, weight, **options):
        super().__init__()
        self.a, self.b = (RMSNorm(len(weight), 1e-6, **options) for _ in range(2))
        self.load_state_dict({"a.weight": weight, "b.weight": weight})

    def forward(self, x_a, x_b):
        return self.a(x_a).sum() + self.b(x_b).sum()


def data_parallel(wrapper, model):
    if wrapper == "DDP":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    # With a group of its own, B enters a collective only if its backward runs.
    for module in (model.b, model):
        fully_shard(module, mesh=init_device_mesh("cuda", (2,)))
        module.set_force_sum_reduction_for_comms(True)  # gloo cannot average
    return model


def averaged_gradients(rank, x, weight, wrapper, **options):
    """Rank 1 gives B no rows. The second step would fail if the first left anything unreduced."""
    norms, x = TwoNorms(weight, **options), x.cuda()
    model = data_parallel(wrapper, norms)
    for _ in range(2):
        model.zero_grad()
        model(x, x[:0] if rank == 1 else x).backward()
        finish_exact_weight_grads(model, dist.group.WORLD, scale=1 / 2)
    gradients = norms.a.weight.grad, norms.b.weight.grad
    return [each if wrapper == "DDP" else each.full_tensor() for each in gradients]


def random_rows(hidden):
    return torch.randn(7, hidden, generator=torch.Generator().manual_seed(0))


SETTINGS = [
    {"wrapper": wrapper, "backend": backend, "exact_weight_grad": exact}
    for wrapper in ("DDP", "FSDP2")
    for backend, exact in [("cuda", False), ("triton", False), ("torch", False), ("cuda", True)]
]
# A weight of 3 is sharded unevenly, and one of 1 leaves rank 1 an empty shard.
UNEVEN_WEIGHTS = [(hidden, exact) for hidden in (3, 1) for exact in (False, True)]


def on_each_rank(rank, world_size):
    by_hand = [averaged_gradients(rank, X, WEIGHT, **settings) for settings in SETTINGS]
    uneven = [
        averaged_gradients(rank, random_rows(size), WEIGHT[:size], "FSDP2", exact_weight_grad=exact)
        for size, exact in UNEVEN_WEIGHTS
    ]
    return by_hand, uneven


def test_one_of_two_ranks_gives_a_norm_no_rows(subtests):
    assert reference(X, WEIGHT, torch.ones(2, 4), 1e-6).dweight.value.tolist() == pytest.approx(
        DWEIGHT.tolist()
    )
    for rank, (by_hand, uneven) in enumerate(run_ranks(on_each_rank, 2)):
        for settings, (a, b) in zip(SETTINGS, by_hand, strict=True):
            with subtests.test(rank=rank, **settings):
                torch.testing.assert_close(a, DWEIGHT, rtol=1e-5, atol=0)
                torch.testing.assert_close(b, DWEIGHT / 2, rtol=1e-5, atol=0)
        for (hidden, exact), (a, b) in zip(UNEVEN_WEIGHTS, uneven, strict=True):
            with subtests.test(rank=rank, hidden=hidden, exact=exact):
                x = random_rows(hidden)
                expected = reference(x, WEIGHT[:hidden], torch.ones_like(x), 1e-6).dweight
                assert_accurate(a, expected)
                assert_accurate(2 * b, expected)

"""A hidden dimension that is sharded between groups, on two ranks."""

from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode

from pytriton_ops import ExactSum, GatedRMSNorm, finish_exact_weight_grads, gated_rms_norm
from tests.norm.gated.running import gated_inputs, leaves_of, reference
from tests.norm.inputs import FORWARD, FP32
from tests.norm.test_sharding import split
from tests.support.accuracy import assert_accurate, assert_same_bits
from tests.support.device import record
from tests.support.processes import run_ranks

HEAD = 8


def heads(count):
    inputs = gated_inputs(5, count * HEAD, dtype=FP32)
    return [tensor.unflatten(-1, (count, HEAD)) for tensor in inputs]


def step(mesh, norm, inputs, dim, weight_dim):
    """The results as DTensors, and how many collectives they took."""
    x, gate, dy = (split(inputs[i], mesh, dim) for i in (0, 1, 3))
    weight = split(inputs[2], mesh, weight_dim)
    with CommDebugMode() as communication, record() as seen:
        y = norm(x, gate, weight)
        y.backward(dy.detach().redistribute(placements=y.placements))
    assert seen.kernel_names[:1] == FORWARD
    results = {"y": y, "dx": x.grad, "dgate": gate.grad, "dweight": weight.grad}
    return results, communication.get_total_counts()


def assert_right(results, inputs):
    for name, exact in reference(*inputs, group_size=HEAD).items():
        assert_accurate(results[name].full_tensor(), exact, name)


def check_whole_groups_need_no_communication(mesh, norm):
    flat = [tensor.flatten(-2) for tensor in heads(4)]
    for inputs, dim, weight_dim, placement in (
        (flat, 1, 0, Shard(0)),
        (flat, 1, None, Partial()),
        (heads(3), 1, 0, Shard(0)),  # two heads on one rank, and one on the other
        (heads(3), 1, None, Partial()),
        (heads(2), 0, None, Partial()),
    ):
        results, collectives = step(mesh, norm, inputs, dim, weight_dim)
        assert collectives == 0
        assert results["y"].placements == results["dgate"].placements == (Shard(dim),)
        assert results["dweight"].placements == (placement,)
        assert_right(results, inputs)


def check_a_split_group_is_gathered(mesh, norm):
    for inputs, dim in (([tensor.flatten(-2) for tensor in heads(1)], 1), (heads(2), 2)):
        results, collectives = step(mesh, norm, inputs, dim, None)
        assert collectives and results["y"].placements == (Replicate(),)
        assert_right(results, inputs)


def check_each_rank_adds_to_its_own_columns(mesh, norm):
    inputs = heads(4)
    alone, total = (ExactSum((4, HEAD), device="cuda") for _ in range(2))
    norm(*leaves_of(*inputs[:3]), weight_grad_into=alone).backward(inputs[3])
    buffer = torch.zeros(4, HEAD, device="cuda")
    for into in (total, buffer):
        assert step(mesh, partial(norm, weight_grad_into=into), inputs, 1, 0)[1] == 0
    own, other = (slice(2 * rank, 2 * rank + 2) for rank in (mesh.get_rank(), 1 - mesh.get_rank()))
    assert_same_bits(total.value()[own], alone.value()[own])
    assert not total.value()[other].any() and not buffer[other].any()
    torch.distributed.all_reduce(buffer)
    assert_accurate(buffer, reference(*inputs, group_size=HEAD)["dweight"])

    module = GatedRMSNorm((4, HEAD), exact_weight_grad=True, **norm.keywords)
    module.weight = torch.nn.Parameter(split(inputs[2], mesh, 0))
    x, gate, dy = (split(inputs[i], mesh, 1) for i in (0, 1, 3))
    module(x, gate).backward(dy.detach())
    finish_exact_weight_grads(module, over=[])
    assert_same_bits(module.weight.grad.full_tensor(), alone.value())


def check_compiled(mesh, norm):
    inputs, compiled = heads(4), torch.compile(norm, fullgraph=True, backend="aot_eager")
    x, gate, dy = (split(inputs[i], mesh, 1) for i in (0, 1, 3))
    weight = split(inputs[2], mesh, 0)
    y = compiled(x, gate, weight)
    y.backward(dy.detach())
    assert_right({"y": y, "dx": x.grad, "dgate": gate.grad, "dweight": weight.grad}, inputs)


def every_check(_rank, world_size, backend):
    mesh = init_device_mesh("cuda", (world_size,))
    norm = partial(gated_rms_norm, group_size=HEAD, backend=backend)
    check_whole_groups_need_no_communication(mesh, norm)
    check_a_split_group_is_gathered(mesh, norm)
    check_each_rank_adds_to_its_own_columns(mesh, norm)
    check_compiled(mesh, norm)
    x, gate, *_ = heads(2)
    with pytest.raises(TypeError, match="gate is a plain tensor; expected a DTensor"):
        norm(split(x, mesh, 0), gate)


def test_on_two_ranks():
    run_ranks(every_check, 2, "cuda")

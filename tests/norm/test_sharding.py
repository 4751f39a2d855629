"""DTensor and FSDP2 on two ranks."""

import copy

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode

from pytriton_ops import RMSNorm, add_rms_norm, rms_norm
from tests.norm.inputs import (
    BF16,
    FORWARD,
    FP32,
    ONE_LAUNCH,
    Worked,
    assert_equals,
    random_inputs,
    run,
)
from tests.support.accuracy import assert_accurate, assert_same_bits, reference
from tests.support.device import record
from tests.support.processes import run_ranks


def split(tensor, mesh, dim):
    """This rank's part as a leaf, with no communication. Parts may be uneven or empty."""
    whole = DTensor.from_local(tensor.detach(), mesh, [Replicate()])
    part = whole if dim is None else whole.redistribute(placements=[Shard(dim)])
    return part.detach().requires_grad_()


def sharded_gradients(mesh, norm, x, weight, dy, dim):
    x, weight, dy = split(x, mesh, dim), split(weight, mesh, None), split(dy, mesh, dim).detach()
    with CommDebugMode() as communication, record() as seen:
        y = norm(x, weight)
        y.backward(dy)
    assert communication.get_total_counts() == 0
    assert (y.shape, y.placements, x.grad.placements) == (x.shape, x.placements, x.placements)
    assert weight.grad.placements == (Partial("sum"),)
    assert seen.kernel_names == (FORWARD if x.to_local().numel() else []) + ONE_LAUNCH
    return y, x.grad, weight.grad


def check_rows_are_never_gathered(mesh, backend):
    def norm(x, weight):
        return rms_norm(x, weight, Worked.eps, backend=backend)

    _, _, dweight = sharded_gradients(mesh, norm, *Worked.inputs(), 0)
    assert_equals(dweight.to_local(), [[1.2, 1.6, 0, 0], [-0.2, 1.4, 0.2, 1.4]][mesh.get_rank()])
    assert_equals(dweight.full_tensor(), Worked.dweight)

    for shape, dim in (((1, 4), 0), ((2, 5, 4), 1), ((3, 2, 4), 0)):
        inputs = random_inputs(*shape, dtype=FP32)
        exact = reference(*inputs, Worked.eps)
        results = sharded_gradients(mesh, norm, *inputs, dim)
        for actual, expected in zip(results, (exact.y, exact.dx, exact.dweight), strict=True):
            assert_accurate(actual.full_tensor(), expected)


def check_a_sharded_hidden_dimension_is_refused(mesh, backend):
    x, weight, _ = Worked.inputs()
    with pytest.raises(ValueError, match="shard a normalised dimension"):
        rms_norm(split(x, mesh, 1), split(weight, mesh, None), backend=backend)
    with pytest.raises(TypeError, match="weight is a plain tensor; expected a DTensor"):
        rms_norm(split(x, mesh, 0), weight, backend=backend)


def check_a_pending_sum_and_a_sharded_weight(mesh, backend):
    x, weight, dy = Worked.inputs()
    pending = DTensor.from_local(x.detach() * (0.25, 0.75)[mesh.get_rank()], mesh, [Partial()])
    weight = split(weight, mesh, 0)
    y = rms_norm(pending, weight, Worked.eps, backend=backend)
    y.backward(split(dy, mesh, None).detach())
    assert_equals(y.full_tensor(), Worked.y)
    assert_equals(weight.grad.full_tensor(), Worked.dweight)


def check_the_fused_add_compiled(mesh, backend):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def block(x, weight):
        y, total = add_rms_norm(x / 2, x / 2, weight, Worked.eps, backend=backend)
        return y + total

    x, weight, dy = Worked.inputs()
    x, weight = split(x, mesh, 0), split(weight, mesh, None)
    block(x, weight).backward(split(dy, mesh, 0).detach())
    assert_equals(x.grad.full_tensor(), Worked.dx, plus=1)
    assert_equals(weight.grad.full_tensor(), Worked.dweight)


def check_fsdp_with_mixed_precision(mesh, backend):
    x, weight, dy = random_inputs(2, 5, 128)
    norm = RMSNorm(128, backend=backend)
    norm.weight.data.copy_(weight)
    policy = MixedPrecisionPolicy(param_dtype=BF16, reduce_dtype=FP32)
    sharded = fully_shard(
        copy.deepcopy(norm), mesh=mesh, mp_policy=policy, reshard_after_forward=True
    )
    sharded.set_force_sum_reduction_for_comms(True)  # gloo cannot average

    y = sharded(x[mesh.get_rank()].float())
    y.backward(dy[mesh.get_rank()])

    alone = [run(x[rank], weight, dy[rank], backend) for rank in range(2)]
    assert_same_bits(y, alone[mesh.get_rank()].y)
    mean = sum(result.dweight.float() for result in alone) / 2
    assert_same_bits(sharded.weight.grad.full_tensor(), mean)


def every_check(_rank, world_size, backend):
    mesh = init_device_mesh("cuda", (world_size,))
    check_rows_are_never_gathered(mesh, backend)
    check_a_sharded_hidden_dimension_is_refused(mesh, backend)
    check_a_pending_sum_and_a_sharded_weight(mesh, backend)
    check_the_fused_add_compiled(mesh, backend)
    check_fsdp_with_mixed_precision(mesh, backend)


def test_on_two_ranks(backend):
    run_ranks(every_check, 2, backend)

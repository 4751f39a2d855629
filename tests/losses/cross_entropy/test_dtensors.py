"""DTensors give the unsharded results, and their logits are never gathered."""

from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode

from pytriton_ops import cross_entropy, linear_cross_entropy
from tests.losses.cross_entropy import every_option
from tests.losses.cross_entropy.reference import (
    OPTIONS,
    assert_linear_right,
    assert_right,
    inputs,
    linear_expected,
    linear_inputs,
    linear_step,
    step,
)
from tests.losses.test_ranks import collectives
from tests.support.accuracy import assert_accurate
from tests.support.device import record
from tests.support.processes import run_ranks

R, whole = Replicate(), DTensor.full_tensor
EVERYTHING = {**OPTIONS, "return_argmax": True}


def split(tensor, mesh, *placements):
    whole = DTensor.from_local(tensor, mesh, [R] * mesh.ndim)
    return whole.redistribute(placements=placements).detach()


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def the_worked_example(mesh):
    logits, label = torch.tensor([[1.0, 2, 3, 4]]).cuda(), torch.tensor([1]).cuda()
    one = split(torch.ones(1).cuda(), mesh, R)
    found = [step(split(logits, mesh, Shard(1)), label, one)]
    for placement in (Shard(0), R):
        hidden, weight = split(torch.ones(1, 1).cuda(), mesh, R), split(logits.T, mesh, placement)
        found.append(linear_step(hidden, weight, label, one)[::2])
    for loss, grad in found:
        assert whole(loss).item() == pytest.approx(2.440190, abs=1e-6)
        expected = [0.0321, -0.9129, 0.2369, 0.6439]
        assert whole(grad).flatten().tolist() == pytest.approx(expected, abs=5e-5)


def logits_match(mesh, shape, placements, function=cross_entropy, labels_at=None):
    logits, labels, loss_grad = inputs(*shape)
    tokens = [R if each == Shard(len(shape) - 1) else each for each in placements]
    given = labels if labels_at is None else split(labels, mesh, *labels_at)
    arguments = split(logits, mesh, *placements), given, split(loss_grad, mesh, *tokens)
    found = step(*arguments, function, **EVERYTHING)
    assert [list(each.placements) for each in found] == [tokens, tokens, placements]
    assert_right([whole(each) for each in found], logits, labels, loss_grad, **OPTIONS)


def layer_matches(mesh, rows, words, hidden_at, weight_at, function=linear_cross_entropy):
    hidden, weight, labels, loss_grad = arguments = linear_inputs(rows, 8, words)
    tokens = [R if each == Shard(len(rows)) else each for each in hidden_at]
    leaves = split(hidden, mesh, *hidden_at), split(weight, mesh, *weight_at)
    found = linear_step(*leaves, labels, split(loss_grad, mesh, *tokens), function, **EVERYTHING)
    assert list(found[0].placements) == tokens
    for given, of_grad in zip(weight_at, found[-1].placements, strict=True):
        assert given == of_grad or (given, of_grad) == (R, Partial())
    assert_linear_right([whole(each) for each in found], *arguments, **OPTIONS)


def every_option_reaches_the_shards(mesh, hidden_at, weight_at, wrap=lambda function: function):
    layer = every_option.Layer.draw(5, 41, torch.bfloat16)
    tokens = [R if each == Shard(1) else each for each in hidden_at]
    sharded = layer._replace(
        hidden=split(layer.hidden, mesh, *hidden_at),
        weight=split(layer.weight, mesh, *weight_at),
        bias=split(layer.bias, mesh, *weight_at),
        grads=[split(each, mesh, *tokens) for each in layer.grads],
    )
    options = {"skip_ignored": True, "logits_dtype": torch.float32, "max_kept_bytes": 0}
    found = sharded.step(wrap(linear_cross_entropy), **options, **every_option.FORMULA)
    # Ranks that share out the tokens or the vocabulary each round their share of a gradient.
    layer.assert_right([whole(each) for each in found], roundings=3, **every_option.FORMULA)

    logits = layer.hidden.float() @ layer.weight.float().T
    grads = [split(each, mesh, *[R] * mesh.ndim) for each in layer.grads]
    given = split(logits, mesh, *[R] * (mesh.ndim - 1), Shard(1)), layer.labels, grads
    found = every_option.step(*given, wrap(cross_entropy), **every_option.FORMULA)
    true = every_option.expected(logits, layer.labels, layer.grads, **every_option.FORMULA)
    for ours, exact in zip(found, true, strict=True):
        assert_accurate(whole(ours), exact)


def only_summaries_are_gathered(mesh):
    hidden, weight, labels, loss_grad = linear_inputs((6,), 8, 41)
    logits, loss_grad = split(hidden @ weight.T, mesh, Shard(1)), split(loss_grad, mesh, R)
    leaves = split(hidden, mesh, R), split(weight, mesh, Shard(0))
    for run in partial(step, logits), partial(linear_step, *leaves):
        with CommDebugMode() as communication, record() as seen:
            run(labels, loss_grad)
        assert communication.get_total_counts() == 0  # it does not look inside our operator
        assert seen.kernel_names == [f"cross_entropy_{k}" for k in ("scan", "finish", "backward")]
        assert collectives(run, labels, loss_grad)[1] == [torch.int32]


def a_sum_of_logits_is_finished_first(mesh):
    logits, labels, loss_grad = inputs(4, 9)
    halves = DTensor.from_local(logits / 2, mesh, [Partial()])
    found = step(halves, labels, split(loss_grad, mesh, R))
    assert_right([whole(each) for each in found], logits, labels, loss_grad)


def fsdp_averages_the_ranks_batches(mesh, dp_mesh, wrap=lambda function: function):
    """With two dimensions, the layer is also split over the second."""
    rank, ranks = dp_mesh.get_local_rank(), dp_mesh.size()
    hidden, weight, labels, loss_grad = linear_inputs((ranks, 3), 8, 42)
    layer = torch.nn.Linear(8, 42, bias=False, device="cuda")
    own, own_grad = hidden[rank], loss_grad[rank]
    if mesh.ndim == 2:
        own, own_grad = split(own, mesh["tp"], R), split(own_grad, mesh["tp"], R)
    layer.weight = torch.nn.Parameter(
        weight if mesh.ndim == 1 else split(weight, mesh["tp"], Shard(0))
    )
    fully_shard(layer, mesh=dp_mesh)
    losses = wrap(linear_cross_entropy)(own.requires_grad_(), layer.weight, labels[rank])
    losses.backward(own_grad)
    assert layer.weight.grad.placements == layer.weight.placements
    true = linear_expected(hidden[rank], weight, labels[rank], loss_grad[rank])
    for found, exact in zip((losses, own.grad), true, strict=False):
        assert_accurate(found if mesh.ndim == 1 else whole(found), exact)
    true_mean = linear_expected(hidden, weight, labels, loss_grad / ranks)[2]
    assert_accurate(whole(layer.weight.grad), true_mean)


def a_shards_gradient_goes_into_its_buffer(mesh):
    hidden, weight, labels, loss_grad = arguments = linear_inputs((6,), 8, 41)
    rows = split(weight, mesh, Shard(0)).requires_grad_()
    into = torch.zeros_like(rows)
    options = {"weight_grad_into": into.to_local()}
    losses = linear_cross_entropy(split(hidden, mesh, R), rows, labels, **options)
    losses.backward(split(loss_grad, mesh, R))
    assert_accurate(whole(into), linear_expected(*arguments)[2])
    with pytest.raises(ValueError, match="the ranks must first sum this weight's gradient"):
        linear_cross_entropy(hidden, rows, labels, **options)


def bad_input_is_named(mesh):
    hidden, weight, labels, _ = linear_inputs((6,), 8, 41)
    logits = split(hidden @ weight.T, mesh, Shard(1))
    with pytest.raises(ValueError, match="group is given with a DTensor"):
        cross_entropy(logits, labels, group=mesh.get_group())
    with pytest.raises(ValueError, match="vocab_size is 42; expected 1 to 41"):
        cross_entropy(logits, labels, vocab_size=42)
    with pytest.raises(ValueError, match=r"labels has shape \(3,\); expected \(6,\)"):
        cross_entropy(logits, labels[:3])
    with pytest.raises(TypeError, match="weight is a plain tensor"):
        linear_cross_entropy(split(hidden, mesh, R), weight, labels)


def on_one_dimension(_rank, ranks):
    mesh = init_device_mesh("cuda", (ranks,))
    the_worked_example(mesh)
    for shape, dim in ((4, 41), 1), ((4, 1), 1), ((2, 3, 40), 1), ((1, 40), 0):
        logits_match(mesh, shape, [Shard(dim)])
    logits_match(mesh, (4, 41), [R], labels_at=[Shard(0)])
    for hidden_at in (R, Shard(0), Shard(1)):
        for weight_at in (R, Shard(0), Shard(1)):
            layer_matches(mesh, (5,), 41, [hidden_at], [weight_at])
    layer_matches(mesh, (5,), 1, [R], [Shard(0)])
    layer_matches(mesh, (9,), 5, [Shard(0)], [Shard(0)])  # here the weight is the one gathered
    every_option_reaches_the_shards(mesh, [R], [Shard(0)])
    every_option_reaches_the_shards(mesh, [Shard(0)], [R])
    every_option_reaches_the_shards(mesh, [R], [Shard(0)], compiled)
    only_summaries_are_gathered(mesh)
    a_sum_of_logits_is_finished_first(mesh)
    fsdp_averages_the_ranks_batches(mesh, mesh)
    a_shards_gradient_goes_into_its_buffer(mesh)
    bad_input_is_named(mesh)
    logits_match(mesh, (4, 41), [Shard(1)], compiled(cross_entropy))
    layer_matches(mesh, (5,), 41, [Shard(0)], [Shard(0)], compiled(linear_cross_entropy))
    fsdp_averages_the_ranks_batches(mesh, mesh, compiled)


def on_two_dimensions(_rank, _ranks):
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    logits_match(mesh, (3, 2, 41), [Shard(0), Shard(2)])
    logits_match(mesh, (1, 41), [Shard(1), Shard(0)], labels_at=[R, Shard(0)])
    layer_matches(mesh, (3, 5), 41, [Shard(0), Shard(1)], [R, Shard(0)])
    layer_matches(mesh, (3, 5), 41, [Shard(0), R], [Shard(0), Shard(0)])
    fsdp_averages_the_ranks_batches(mesh, mesh["dp"])
    logits_match(mesh, (3, 2, 41), [Shard(0), Shard(2)], compiled(cross_entropy))
    logits, labels, _ = inputs(4, 40)
    with pytest.raises(ValueError, match="on at most one dimension of the mesh"):
        cross_entropy(split(logits, mesh, Shard(1), Shard(1)), labels)


def test_a_mesh_of_one_dimension():
    run_ranks(on_one_dimension, 2)


def test_a_mesh_of_two_dimensions():
    run_ranks(on_two_dimensions, 4)

"""A vocabulary that is split over ranks gives the unsplit results."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pytriton_ops import cross_entropy, linear_cross_entropy, mtp_targets, router_losses
from tests.losses.cross_entropy import every_option
from tests.losses.cross_entropy.reference import (
    OPTIONS,
    assert_linear_right,
    assert_right,
    inputs,
    linear_inputs,
    linear_step,
    step,
)
from tests.losses.test_ranks import GATHER, collectives, on_ranks, summed
from tests.support.accuracy import assert_same_bits
from tests.support.device import SIMULATED, no_synchronisation
from tests.support.processes import run_ranks

BACKENDS = ["cuda", "triton", "torch"]


def of_all_ranks(tensor):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, tensor.detach().cpu())
    return gathered


def with_one_collective(function, *arguments, **options):
    options |= {**OPTIONS, "group": dist.group.WORLD, "return_argmax": True}
    found, entered = collectives(function, *arguments, **options)
    assert entered == [torch.int32]  # floats would hold NaN, which NCCL can be told to refuse
    for result in found[:2]:
        for other in of_all_ranks(result):
            assert_same_bits(result, other)
    return found


def the_worked_example(rank, _ranks, backend):
    logits = torch.tensor([[[0.1, 0.2]], [[0.3, 0.4]]])[rank].log().cuda()
    options = {"labels": torch.tensor([3]).cuda(), "group": dist.group.WORLD, "backend": backend}
    for smoothing, expected in (0.1, 0.9755), (0.1 * 4 / 3, 0.9952):  # torch's, and Megatron's
        loss = cross_entropy(logits, label_smoothing=smoothing, **options)
        assert loss.item() == pytest.approx(expected, abs=5e-5)


def logits_match(rank, _ranks, backend, widths, words):
    logits, labels, loss_grad = inputs(5, sum(widths), dtype=torch.bfloat16)
    logits[3] = 1  # every rank has the largest logit
    labels = labels.clamp(max=words - 1)
    options = {"vocab_size": words, "backend": backend}
    if len(set(widths)) > 1:
        options["vocab_start"] = sum(widths[:rank])
    own = logits.split(widths, 1)[rank].contiguous()
    *found, grad = with_one_collective(step, own, labels, loss_grad, **options)
    grad = torch.cat(of_all_ranks(grad), 1)
    assert_right([*found, grad[:, :words]], logits[:, :words], labels, loss_grad, **OPTIONS)
    assert not grad[:, words:].any()


def the_output_layer_matches(rank, ranks, backend, words):
    hidden, weight, labels, loss_grad = linear_inputs((2, 3), 16, 2100 * ranks)
    labels = labels.clamp(max=words - 1)
    own = hidden, weight.chunk(ranks)[rank], labels, loss_grad
    *found, hidden_grad, weight_grad = with_one_collective(
        linear_step, *own, vocab_size=words, backend=backend
    )
    weight_grad = torch.cat(of_all_ranks(weight_grad))
    found += [summed(hidden_grad), weight_grad[:words]]
    assert_linear_right(found, hidden, weight[:words], labels, loss_grad, **OPTIONS)
    assert not weight_grad[words:].any()


def a_label_that_no_rank_has_gives_nan(_rank, ranks, backend):
    logits, labels, loss_grad = inputs(4, 40)
    labels[3] = 40 * ranks
    losses, grad = step(logits, labels, loss_grad, group=dist.group.WORLD, backend=backend)
    assert losses.isnan().tolist() == grad.isnan().all(1).tolist() == [False] * 3 + [True]


def it_compiles(_rank, _ranks):
    compiled = torch.compile(cross_entropy, fullgraph=True, backend="aot_eager")
    both = [step(*inputs(4, 40), f, group=dist.group.WORLD) for f in (cross_entropy, compiled)]
    for eager, same in zip(*both, strict=True):
        assert_same_bits(eager, same)


def what_would_be_wrong_is_refused(_rank, _ranks):
    logits, labels, _ = inputs(4, 40)

    def total(logits, **options):
        return cross_entropy(logits, labels, group=dist.group.WORLD, **options).sum()

    with pytest.raises(ValueError, match="vocab_start is given but vocab_size is None"):
        total(logits, vocab_start=0)
    with pytest.raises(RuntimeError, match=r"group is given under a torch\.func transform"):
        torch.func.grad(total)(logits)
    loss = total(logits.requires_grad_(), backend="torch")
    (grad,) = torch.autograd.grad(loss, logits, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative with a group"):
        grad.square().sum().backward()


def slices_that_do_not_fit_are_refused_on_every_rank(rank, _ranks, backend):
    def assert_refused(widths, starts=(None, None), sizes=(None, None)):
        hidden, weight, *_ = linear_inputs((4,), 8, 40)
        weight, labels = weight[: widths[rank]], torch.zeros(4, dtype=torch.int64, device="cuda")
        options = {"vocab_start": starts[rank], "vocab_size": sizes[rank], "backend": backend}
        forms = (cross_entropy, hidden @ weight.T), (linear_cross_entropy, hidden, weight)
        for function, *tensors in forms:
            with pytest.raises(RuntimeError, match=r"overlap or leave a gap.*its own vocab_start"):
                function(*tensors, labels, group=dist.group.WORLD, **options)

    for widths in (3, 2), (2, 3), (0, 3), (3, 0):
        assert_refused(widths)
    assert_refused((3, 2), sizes=(5, 5))
    assert_refused((4, 4), sizes=(9, 9))
    assert_refused((3, 2), (0, 2), (5, 5))
    assert_refused((3, 2), (0, 4), (6, 6))
    assert_refused((3, 2), (0, 3), (5, 6))
    if SIMULATED:  # on a GPU, the assert would be the end of these processes
        for width in (6, 7):
            step(*inputs(4, width), group=dist.group.WORLD, backend=backend)
        assert_refused((6, 8))  # only one rank's width is new
        assert_refused((6, 7))  # neither is


def slices_may_lie_in_any_order(rank, _ranks, backend):
    logits, labels, loss_grad = inputs(4, 40)
    own, start = [(logits[:, 15:], 15), (logits[:, :15], 0)][rank]
    options = {"vocab_start": start, "vocab_size": 40, "backend": backend}
    losses, grad = step(own, labels, loss_grad, group=dist.group.WORLD, **options)
    assert_right([losses, torch.cat(of_all_ranks(grad)[::-1], 1)], logits, labels, loss_grad)


def only_a_slices_first_call_waits_and_none_warns(_rank, _ranks):
    step(*inputs(4, 50), group=dist.group.WORLD)
    arguments = inputs(5, 50)

    def gather_without_gloo(gathered, own, group):  # which waits for the device itself
        gathered.copy_(own.expand_as(gathered))
        gathered[:, -1] = marks

    with (
        mock.patch.object(dist, GATHER, wraps=getattr(dist, GATHER)) as gather,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error", FutureWarning)
        step(*arguments, group=dist.group.WORLD)
    marks = gather.call_args.args[0][:, -1].clone()
    with mock.patch.object(dist, GATHER, gather_without_gloo), no_synchronisation():
        step(*arguments, group=dist.group.WORLD)


def every_option_holds_over_the_ranks(rank, ranks, backend, valid):
    """The second rank's last classes are padding."""
    layer, classes = every_option.Layer.draw(300, 2 * 2100), 4190
    layer.labels.clamp_(max=classes - 1)[valid:] = -100
    own = layer._replace(weight=layer.weight.chunk(ranks)[rank], bias=layer.bias.chunk(ranks)[rank])
    options = {"group": dist.group.WORLD, "vocab_size": classes, "backend": backend}
    options |= {**every_option.FORMULA, "skip_ignored": True, "max_kept_bytes": 256 * 4 * 1000}
    (*found, hidden_grad, weight_grad, bias_grad), entered = collectives(own.step, **options)
    assert entered == [torch.int32]
    grads = [torch.cat(of_all_ranks(each)) for each in (weight_grad, bias_grad)]
    unpadded = layer._replace(weight=layer.weight[:classes], bias=layer.bias[:classes])
    found += [summed(hidden_grad), *(grad[:classes] for grad in grads)]
    unpadded.assert_right(found, **every_option.FORMULA)
    assert not any(grad[classes:].any() for grad in grads)


def with_a_reused_group_name(rank, _ranks, folder):
    """The first rank gives the same arguments each time."""
    logits, labels, loss_grad = inputs(4, 12)
    names, earlier = set(), None
    for run, widths in enumerate([(4, 4, 4), (4, 8), (4, 4, 4)]):
        if dist.is_initialized():
            dist.barrier()  # another rank may still be connecting, or reading
            dist.destroy_process_group()
        if rank >= len(widths):
            continue
        dist.init_process_group("gloo", f"file://{folder}/{run}", rank=rank, world_size=len(widths))
        group = dist.group.WORLD
        names.add(group.group_name)
        own = logits.split(widths, 1)[rank].contiguous()
        options = {"vocab_start": sum(widths[:rank]), "vocab_size": 12}
        for backend in BACKENDS:
            losses, grad = step(own, labels, loss_grad, group=group, backend=backend, **options)
            assert_right([losses, torch.cat(of_all_ranks(grad), 1)], logits, labels, loss_grad)
        counts = router_losses(logits, 1, aux_coeff=1.0, group=group).tokens_per_expert
        targets = mtp_targets(labels[None].abs(), None, 1, cp_group=group, cp_layout="contiguous")
        assert counts.sum() == targets.main_count == 4 * len(widths)
        if earlier is not None:
            with pytest.raises(ValueError, match="the process group has been destroyed"):
                cross_entropy(own, labels, group=earlier, **options)
        earlier = group
    assert len(names) == 1


def test_a_group_that_gets_a_destroyed_ones_name(tmp_path):
    run_ranks(with_a_reused_group_name, 3, tmp_path)


def test_two_ranks():
    checks = [
        (only_a_slices_first_call_waits_and_none_warns,),
        (it_compiles,),
        (what_would_be_wrong_is_refused,),
    ]
    for backend in BACKENDS:
        checks += [
            (the_worked_example, backend),
            (slices_that_do_not_fit_are_refused_on_every_rank, backend),
            (slices_may_lie_in_any_order, backend),
            (a_label_that_no_rank_has_gives_nan, backend),
            (logits_match, backend, [40001, 40001], 80002),
            (logits_match, backend, [40001, 7], 40005),  # with unequal numbers of parts
            (logits_match, backend, [300, 300], 290),  # one rank holds only padding
            (logits_match, backend, [0, 300], 300),
            (the_output_layer_matches, backend, 4190),
            (the_output_layer_matches, backend, 2090),
            (every_option_holds_over_the_ranks, backend, 20),
            (every_option_holds_over_the_ranks, backend, 0),
        ]
    on_ranks(2, *checks)

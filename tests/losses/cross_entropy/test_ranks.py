"""A vocabulary that is split over ranks gives the unsplit results."""

import pytest
import torch
import torch.distributed as dist

from pytriton_ops import cross_entropy
from tests.losses.cross_entropy.reference import (
    OPTIONS,
    assert_linear_right,
    assert_right,
    inputs,
    linear_inputs,
    linear_step,
    step,
)
from tests.losses.test_ranks import collectives, on_ranks, summed
from tests.support.accuracy import assert_same_bits

BACKENDS = ["cuda", "triton", "torch"]


def of_all_ranks(tensor):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, tensor.detach().cpu())
    return gathered


def with_one_collective(function, *arguments, **options):
    options |= {**OPTIONS, "group": dist.group.WORLD, "return_argmax": True}
    found, entered = collectives(function, *arguments, **options)
    assert entered == [torch.float32]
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


def test_two_ranks():
    checks = [(it_compiles,), (what_would_be_wrong_is_refused,)]
    for backend in BACKENDS:
        checks += [
            (the_worked_example, backend),
            (a_label_that_no_rank_has_gives_nan, backend),
            (logits_match, backend, [40001, 40001], 80002),
            (logits_match, backend, [40001, 7], 40005),  # with unequal numbers of parts
            (logits_match, backend, [300, 300], 290),  # one rank holds only padding
            (logits_match, backend, [0, 300], 300),
            (the_output_layer_matches, backend, 4190),
            (the_output_layer_matches, backend, 2090),
        ]
    on_ranks(2, *checks)

"""`skip_ignored` leaves ignored tokens out of the products, and changes no result."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import gpusim
from pytriton_ops import linear_cross_entropy
from tests.losses.cross_entropy.every_option import FORMULA, Layer
from tests.losses.cross_entropy.reference import assert_linear_right, linear_inputs, linear_step
from tests.losses.cross_entropy.watching import products
from tests.support.accuracy import assert_same_bits
from tests.support.device import no_synchronisation
from tests.support.processes import run_in_process

ROWS, FEATURES, CLASSES = 600, 8, 64


def with_valid(labels, count, seed=0):
    order = torch.randperm(labels.numel(), generator=torch.Generator().manual_seed(seed)).cuda()
    return labels.abs().remainder(CLASSES).where(order.view(labels.shape) < count, -100)


@pytest.mark.parametrize(
    ("valid", "in_products"), [(0, 1), (1, 256), (256, 256), (257, 512), (513, ROWS)]
)
def test_the_products_have_the_valid_rows_and_few_more(any_backend, valid, in_products):
    layer = Layer.draw(ROWS, CLASSES, torch.bfloat16)
    layer = layer._replace(labels=with_valid(layer.labels, valid))
    spoiled = layer._replace(hidden=layer.hidden.where(layer.labels[:, None] >= 0, torch.nan))
    with products() as made:
        found = spoiled.step(skip_ignored=True, **FORMULA, backend=any_backend)
    layer.assert_right(found, **FORMULA)
    assert made.multiplications == 3 * in_products * FEATURES * CLASSES


@pytest.mark.parametrize("valid", [100, ROWS - 1])
def test_leading_dimensions_the_argmax_and_a_buffer(valid):
    hidden, weight, labels, loss_grad = linear_inputs((ROWS // 3, 3), FEATURES, CLASSES)
    hidden, labels, loss_grad = hidden.transpose(0, 1), with_valid(labels, valid).T, loss_grad.T
    into = torch.zeros_like(weight)
    options = {"skip_ignored": True, "return_argmax": True, "weight_grad_into": into}
    losses, argmax, hidden_grad, _ = linear_step(hidden, weight, labels, loss_grad, **options)
    assert_linear_right([losses, hidden_grad, into], hidden, weight, labels, loss_grad)
    assert torch.equal(argmax, (hidden @ weight.T).argmax(-1).where(labels >= 0, -1))


@pytest.mark.simulator
def test_it_waits_for_the_device_once():
    hidden, weight, labels, loss_grad = linear_inputs((ROWS,), FEATURES, CLASSES)
    labels = with_valid(labels, 100)
    with gpusim.record() as seen:
        linear_step(hidden, weight, labels, loss_grad, skip_ignored=True)
    assert seen.synchronisations == 1


def skipping(hidden, weight, labels):
    return linear_cross_entropy(hidden, weight, labels, skip_ignored=True)


@pytest.mark.parametrize("recorder", ["compile", "make_fx", "jit"])
def test_a_recorded_graph_skips_nothing_and_so_fits_any_labels(recorder):
    torch.compiler.reset()
    hidden, weight, labels, _ = linear_inputs((ROWS,), FEATURES, CLASSES)
    few, many = with_valid(labels, 5), with_valid(labels, 590, seed=1)
    graph = {
        "compile": lambda *_: torch.compile(skipping, fullgraph=True, backend="aot_eager"),
        "make_fx": make_fx(skipping),
        "jit": lambda *given: torch.jit.trace(skipping, given),
    }[recorder](hidden, weight, few)
    for labels in few, many:
        with no_synchronisation():
            found = graph(hidden, weight, labels)
        assert_same_bits(found, linear_cross_entropy(hidden, weight, labels))


def replay_with_more_valid_labels():
    hidden, weight, labels, _ = linear_inputs((ROWS,), FEATURES, CLASSES)
    given, graph = with_valid(labels, 5), torch.cuda.CUDAGraph()
    linear_cross_entropy(hidden, weight, given)
    with torch.cuda.graph(graph):
        losses = skipping(hidden, weight, given)
    given.copy_(with_valid(labels, 590))
    graph.replay()
    assert_same_bits(losses, linear_cross_entropy(hidden, weight, given))


def test_so_does_a_captured_one():
    run_in_process(replay_with_more_valid_labels, caching_allocator=True)

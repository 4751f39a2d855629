from unittest import mock

import pytest
import torch

from pytriton_ops import attach_loss
from pytriton_ops.losses.attach import shared_graph


def steps_searched(layers, side_is_deep):
    """Each layer has one output that shares no graph with its loss."""
    steps = []

    class CountingQueue(shared_graph.deque):
        def popleft(self):
            steps.append(None)
            return super().popleft()

    hidden, side, router = (torch.ones(1, requires_grad=True) for _ in range(3))
    with mock.patch.object(shared_graph, "deque", CountingQueue):
        for _ in range(layers):
            hidden = hidden * 1
            hidden, new_side = attach_loss((hidden, side * 1), hidden * router)
            side = new_side if side_is_deep else side
    hidden.backward()
    assert router.grad.item() == layers
    return len(steps)


@pytest.mark.parametrize("side_is_deep", [False, True])
def test_the_work_is_linear_in_the_layers(side_is_deep):
    assert steps_searched(1600, side_is_deep) < 8.1 * steps_searched(200, side_is_deep)


def test_a_search_finds_what_an_earlier_one_walked():
    x, y = (torch.ones(1, requires_grad=True) for _ in range(2))
    first, second = x.exp().exp(), y.exp().exp()
    assert not shared_graph.share_a_graph(first.sin(), [second.sin()])
    assert shared_graph.share_a_graph(first.cos(), [first.tan()])
    assert not shared_graph.share_a_graph(first.cos(), [second.cos(), x.exp()])

"""Makes the backward pass through some tensors (carriers) reach others (riders), exactly once.

A backward call runs, and frees, all that it can reach, whether or not a gradient flows there. If
every carrier had an edge to the riders, a second carrier's own backward call would find their
graph freed, and a first might free the graph of the second. So only the carriers that share a
graph with the riders get that edge. Any other starts a nested backward call that frees nothing,
and only if the call that it is in will not reach the riders by an edge.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from pytriton_ops.runtime import backward_pass, torch_private

MakeGradients = Callable[[], Sequence[Tensor]]


def carry(
    carriers: Sequence[Tensor], riders: Sequence[Tensor], make_gradients: MakeGradients
) -> list[Tensor]:
    """Aliases of the carriers. The first backward through any gives the riders their gradients."""
    # Riders that are leaves have no graph to free.
    any_edge_is_safe = len(carriers) == 1 or all(rider.grad_fn is None for rider in riders)
    has_edge = [any_edge_is_safe or _share_a_graph(carrier, riders) for carrier in carriers]
    if not any(has_edge):
        has_edge[0] = True
    delivery = _Delivery(make_gradients, () if all(has_edge) else riders)
    return [
        _Carrier.apply(delivery, carrier, *(riders if edge else ()))
        for carrier, edge in zip(carriers, has_edge, strict=True)
    ]


class _Delivery:
    """The riders' gradients, which the carriers of one forward pass owe between them."""

    def __init__(self, make_gradients: MakeGradients, riders: Sequence[Tensor]) -> None:
        self.make_gradients = make_gradients
        self.riders = riders  # held only if a nested call may need them
        self.nodes_with_edge: list[weakref.ref[Any]] = []  # weak, since the nodes hold this
        self.is_owed = True

    def take(self) -> Sequence[Tensor]:
        self.is_owed, self.riders = False, ()
        return self.make_gradients()

    def deliver_unless_an_edge_will(self) -> None:
        nodes = [reference() for reference in self.nodes_with_edge]
        if not self.riders or any(n and torch_private.will_run_node(n) for n in nodes):
            return
        if not backward_pass.wants_everything():
            raise RuntimeError(
                "an attached tensor shares no graph with the outputs being differentiated, so "
                "torch.autograd.grad and backward(inputs=...) cannot reach it; use backward()"
            )
        riders = self.riders
        torch.autograd.backward(riders, self.take(), retain_graph=True)


class _Carrier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, delivery: _Delivery, carrier: Tensor, *riders: Tensor) -> Tensor:
        ctx.delivery, ctx.rider_count = delivery, len(riders)
        ctx.set_materialize_grads(False)
        if riders:
            delivery.nodes_with_edge.append(weakref.ref(ctx))
        # The same memory, but no view: autograd would make one of `carrier` returned as it is.
        return carrier.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if ctx.rider_count == 0:
            ctx.delivery.deliver_unless_an_edge_will()
        elif ctx.delivery.is_owed:
            return None, grad, *ctx.delivery.take()
        return None, grad, *[None] * ctx.rider_count


def _share_a_graph(carrier: Tensor, riders: Sequence[Tensor]) -> bool:
    """Searches from both ends by turns, so that near relatives meet in a few steps."""
    starts = [carrier.grad_fn], [rider.grad_fn for rider in riders]
    queues: list[deque[Node | None]] = [deque(nodes) for nodes in starts]
    seen: tuple[set[Node], set[Node]] = set(), set()
    while any(queues):
        for side, queue in enumerate(queues):
            node = queue.popleft() if queue else None
            # A leaf's node has no edges and frees nothing, so sharing it is harmless.
            if node is None or node in seen[side] or not node.next_functions:
                continue
            if node in seen[1 - side]:
                return True
            seen[side].add(node)
            queue.extend(parent for parent, _ in node.next_functions)
    return False

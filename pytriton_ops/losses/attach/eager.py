"""Makes the backward pass through some outputs also reach other tensors, the attached ones.

A backward call runs, and frees, all that it can reach, whether or not a gradient flows there. If
every output had an edge to the attached tensors, a second output's own backward call would find
their graph freed, and a first might free the graph of the second. So only the outputs that share a
graph with them get that edge. Any other starts a nested backward call that frees nothing, and only
if the call that it is in will not reach them by an edge.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pytriton_ops.losses.attach.in_place import watch_for_changes
from pytriton_ops.losses.attach.shared_graph import share_a_graph
from pytriton_ops.runtime import backward_pass, torch_private


def attach_loss(outputs: Sequence[Tensor], loss: Tensor, scale: float | Tensor) -> list[Tensor]:
    shape, dtype, device = loss.shape, loss.dtype, loss.device

    def make_gradients() -> list[Tensor]:
        if isinstance(scale, Tensor):  # a copy, since autograd may keep it or add to it
            return [scale.detach().to(dtype, copy=True).reshape(()).expand(shape)]
        return [torch.full(shape, scale, dtype=dtype, device=device)]

    return _attach(outputs, [loss], _Sender(make_gradients, sends_zeros=False))


def keep_in_graph(outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    templates = [tensor.detach() for tensor in tensors if tensor.requires_grad]

    def make_gradients() -> list[Tensor]:
        return [torch.zeros_like(template) for template in templates]

    return _attach(outputs, tensors, _Sender(make_gradients, sends_zeros=True))


def _attach(
    outputs: Sequence[Tensor], tensors: Sequence[Tensor], sender: "_Sender"
) -> list[Tensor]:
    attached = [tensor for tensor in tensors if tensor.requires_grad]
    # Leaves have no graph to free.
    any_edge_is_safe = len(outputs) == 1 or all(tensor.grad_fn is None for tensor in attached)
    has_edge = [any_edge_is_safe or share_a_graph(output, attached) for output in outputs]
    if not any(has_edge):
        has_edge[0] = True
    if not all(has_edge):
        sender.attached = attached
    results = []
    for output, edge in zip(outputs, has_edge, strict=True):
        result = _Alias.apply(sender, output, *(attached if edge else ()))
        if (node := result.grad_fn) is not None:
            node.watch = watch_for_changes(output, result)
        results.append(result)
    return results


class _Sender:
    """Hands out the attached tensors' gradients for all the outputs of one call.

    Of the passes that want every gradient, only the first gets them. A pass that names its inputs,
    as `autograd.grad` does, may drop them, so it gets them without using them up.
    """

    def __init__(self, make_gradients: Callable[[], Sequence[Tensor]], sends_zeros: bool) -> None:
        self.make_gradients, self.sends_zeros = make_gradients, sends_zeros
        self.attached: Sequence[Tensor] = ()  # held only if a nested call may need them
        self.nodes_with_edge: list[weakref.ref[Any]] = []  # weak, since the nodes hold this
        self.is_used_up = self.made_a_graph = False
        self.last_pass: int | None = None

    def take(self) -> Sequence[Tensor] | None:
        """The gradients, or None if this pass is not to send them from here."""
        this_pass, wants_all = torch_private.current_pass_id(), backward_pass.wants_everything()
        if this_pass == self.last_pass or (self.is_used_up and (wants_all or self.made_a_graph)):
            return None
        if self.made_a_graph and not self.sends_zeros:
            raise RuntimeError(
                "attach_loss has no second derivative: after autograd.grad(create_graph=True) it "
                "cannot tell whether a pass should send the scale; add the loss to the main one"
            )
        self.last_pass, self.made_a_graph = this_pass, torch.is_grad_enabled()
        if wants_all:
            self.is_used_up, self.attached = True, ()
        return self.make_gradients()

    def send_unless_an_edge_will(self) -> None:
        nodes = [reference() for reference in self.nodes_with_edge]
        if not self.attached or any(n and torch_private.will_run_node(n) for n in nodes):
            return
        if not backward_pass.wants_everything():
            raise RuntimeError(
                "an attached tensor shares no graph with the outputs being differentiated, so "
                "torch.autograd.grad and backward(inputs=...) cannot reach it; use backward()"
            )
        attached = self.attached
        torch.autograd.backward(attached, self.take(), retain_graph=True)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sender: _Sender, output: Tensor, *attached: Tensor) -> Tensor:
        ctx.sender, ctx.attached_count, ctx.watch = sender, len(attached), None
        ctx.set_materialize_grads(False)
        if attached:
            sender.nodes_with_edge.append(weakref.ref(ctx))
        # The same memory, but no view: autograd would make one of `output` returned as it is.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if ctx.watch is not None:
            ctx.watch.note_gradient_from_result(grad)
        if ctx.attached_count == 0:
            ctx.sender.send_unless_an_edge_will()
            return None, grad
        return None, grad, *(ctx.sender.take() or [None] * ctx.attached_count)

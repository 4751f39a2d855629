"""Asks autograd's engine what the running backward pass wants.

`needs_input_grad` is fixed by the forward. A pass that names its inputs, as each half of a
zero-bubble backward does, may want fewer gradients.
"""

import torch
from torch import Tensor

from pytriton_ops.runtime import torch_private

# False under autograd.grad and backward(inputs=...).
wants_everything = torch_private.pass_names_no_inputs


_last_pass_naming_a_weight = -1


def wants(node: torch.autograd.graph.Node) -> bool:
    return _will_run(node) is not False


def may_want_weight(node: torch.autograd.graph.Node) -> bool:
    """Like `wants`, but once a pass has named one weight, it is taken to want them all.

    Learning that a leaf was named costs an exception, which takes longer than the whole backward.
    """
    global _last_pass_naming_a_weight
    this_pass = torch_private.current_pass_id()
    answer = None if this_pass == _last_pass_naming_a_weight else _will_run(node)
    if answer is None:
        _last_pass_naming_a_weight = this_pass
    return answer is not False


def _will_run(node: torch.autograd.graph.Node) -> bool | None:
    """None for a leaf that autograd.grad was asked for."""
    try:
        return torch_private.will_run_node(node)
    except RuntimeError:
        return None


def running_compiled_node() -> torch.autograd.graph.Node | None:
    """The node of a compiled region, if its backward is what is running."""
    node = torch_private.current_node()
    return node if node is not None and node.name() == "CompiledFunctionBackward" else None


def compiled_pass_skips(weight: Tensor) -> bool:
    """A compiled backward computes every gradient, and the engine drops the unwanted ones.

    This can tell only for a weight that is a leaf and an input of the compiled region.
    """
    if wants_everything() or (running := running_compiled_node()) is None:
        return False
    return any(
        node is not None and getattr(node, "variable", None) is weight and not wants(node)
        for node, _ in running.next_functions
    )

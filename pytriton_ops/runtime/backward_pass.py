"""Asks autograd's engine what the running backward pass wants.

`needs_input_grad` is fixed by the forward. A pass that names its inputs, as each half of a
zero-bubble backward does, may want fewer gradients.
"""

import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any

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


def accumulates_into(leaf: Any) -> bool:
    """Whether this pass's gradient of a parameter only ends up added to its `grad`.

    Otherwise a hook sees it, or the caller gets it from autograd.grad or may differentiate it.
    """
    if torch.is_grad_enabled() or torch_private.has_gradient_hooks(leaf.variable):
        return False
    return wants_everything() or _will_run(leaf) is not None or _is_zero_bubble_weight_pass()


def _is_zero_bubble_weight_pass() -> bool:
    """torch's pipelines add what autograd.grad returns to `grad`. Only their stack shows that."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(f.f_code.co_name == "stage_backward_weight" for each in stacks for f, _ in each)


def ends_behind(nodes: Iterable[Any]) -> list[Any]:
    """The nodes at which a gradient that starts from these would end."""
    ends, seen, stack = [], set(), list(nodes)
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            parents = [parent for parent, _ in node.next_functions if parent is not None]
            stack += parents
            ends += [] if parents else [node]
    return ends


def leaves_behind(nodes: Iterable[Any]) -> list[Any]:
    """Those ends that accumulate into a parameter."""
    return [node for node in ends_behind(nodes) if hasattr(node, "variable")]


def when_finished(action: Callable[[], None]) -> None:
    """Runs `action` when the outermost pass has ended, and DDP and FSDP have done their part."""

    def unless_nested() -> None:
        if (outer := torch_private.current_node()) is None:
            return action()

        def in_outer_pass(*_: Any) -> None:
            handle.remove()
            when_finished(action)

        handle = outer.register_hook(in_outer_pass)

    torch_private.at_end_of_pass(lambda: torch_private.at_end_of_pass(unless_nested))


def running_compiled_node() -> torch.autograd.graph.Node | None:
    """The node of a compiled region, if its backward is what is running."""
    node = torch_private.current_node()
    return node if node is not None and node.name() == "CompiledFunctionBackward" else None


def edges_of_compiled_inputs(inputs: Iterable[Tensor]) -> list[Any]:
    """The nodes that get their gradients. An input that the compiler has copied is not found."""
    nodes = _compiled_edges()
    leaves = {node: node.variable for node in nodes if hasattr(node, "variable")}

    def edge_of(tensor: Tensor) -> Any:
        found = [node for node in nodes if node is tensor.grad_fn or leaves.get(node) is tensor]
        if not found:  # the compiler unwraps a DTensor, and saved-tensor hooks make new objects
            addresses = {node: torch_private.local_part(w).data_ptr() for node, w in leaves.items()}
            found = [node for node, address in addresses.items() if address == tensor.data_ptr()]
        return found[0] if len(set(found)) == 1 else None

    return list(dict.fromkeys(edge for each in inputs if (edge := edge_of(each)) is not None))


def compiled_pass_wants(edges: list[Any] | None) -> bool:
    """Whether the engine will keep the gradient of any of these edges. None stands for unknown."""
    if wants_everything():
        return True
    if edges is not None:
        return any(map(wants, edges))
    if all(map(wants, _compiled_edges())):
        return True
    raise RuntimeError(
        "weight_grad_into is given in compiled code, which cannot tell whether this backward pass "
        "wants the weight's gradient; expected a weight that the compiled function takes as a "
        "parameter or computes from parameters, or a pass that names no inputs"
    )


def _compiled_edges() -> list[Any]:
    running = running_compiled_node()
    return [node for node, _ in running.next_functions if node is not None] if running else []

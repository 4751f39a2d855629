"""Ties losses and unused parameters to a layer's output, so that its backward reaches them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from pytriton_ops.losses.attach import eager, traced
from pytriton_ops.losses.scale import LossScale
from pytriton_ops.runtime import torch_private, watchers
from pytriton_ops.runtime.checks import FLOATS, check_number, check_scalar_tensor, check_tensor

Output = TypeVar("Output")
Attach = Callable[..., Sequence[Tensor]]


def attach_loss(output: Output, loss: Tensor, scale: float | Tensor | LossScale = 1.0) -> Output:
    """Returns `output`, such that backward through it also sends `scale` into `loss`.

    That happens once per call of this function, whichever tensors of the result are used, and in
    however many `backward()` calls. A pass that names its inputs, as `autograd.grad` does, includes
    the loss and does not count. The result shares the memory of `output`, but holds no view.

    Args:
        output: A tensor, or any nesting of dicts, lists and tuples with a floating tensor in it.
        loss: Of any shape; each element gets the gradient `scale`.
        scale: A number, a tensor of one element on the device of `loss`, or a `LossScale`. The
            last two are read during the backward pass.
    """
    check_tensor("loss", loss, FLOATS)
    value = scale.value if isinstance(scale, LossScale) else scale
    if isinstance(value, Tensor):
        check_scalar_tensor("scale", value, loss.device)
    else:
        check_number("scale", value)
    return _map_outputs("attach_loss", output, eager.attach_loss, traced.attach_loss, loss, value)


def keep_in_graph(output: Output, tensors: Tensor | Iterable[Tensor]) -> Output:
    """Returns `output`, such that backward through it gives `tensors` gradients of exactly zero.

    Unlike `output + 0 * tensor.sum()`, it never reads them, so infinities do no harm. Their
    gradient hooks fire, and a rank that did not use them enters the same collectives as the rest.

    Args:
        output: As for `attach_loss`.
        tensors: Parameters or features. Those that need no gradient are passed over.
    """
    given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for position, tensor in enumerate(given):
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"tensors[{position}] is of type {type(tensor).__name__}; expected a tensor"
            )
    return _map_outputs("keep_in_graph", output, eager.keep_in_graph, traced.keep_in_graph, given)


def _map_outputs(name: str, output: Output, run: Attach, trace: Attach, *arguments: Any) -> Output:
    """Replaces the tensors that need a gradient or, if none does, those that could have one."""
    if watchers.unsupported_transform():
        raise RuntimeError(
            f"{name} acts on backward passes only, and was called under a torch.func transform or "
            "forward-mode AD; return the tensors from the function instead"
        )
    leaves, structure = torch_private.tree_flatten(output)
    places = [place for place, leaf in enumerate(leaves) if _can_carry(leaf)]
    if not places:
        held = [str(x.dtype) if isinstance(x, Tensor) else type(x).__name__ for x in leaves]
        raise ValueError(
            f"nothing in output can carry a gradient: it holds {', '.join(held) or 'nothing'}; "
            "expected a floating tensor, alone or in dicts, lists and tuples"
        )
    is_compiled = torch.compiler.is_dynamo_compiling()
    is_recorded = torch.compiler.is_exporting() if is_compiled else watchers.is_tracing()
    if not is_recorded:  # a recorded program may be given other inputs that need gradients
        places = [place for place in places if leaves[place].requires_grad] or places
    chosen = [leaves[place] for place in places]
    is_traced = is_compiled or is_recorded
    results = trace(chosen, *arguments, is_recorded) if is_traced else run(chosen, *arguments)
    new = dict(zip(places, results, strict=True))
    leaves = [new[i] if i in new else _without_base(leaf) for i, leaf in enumerate(leaves)]
    return torch_private.tree_unflatten(leaves, structure)


def _can_carry(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _without_base(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and (torch.compiler.is_compiling() or leaf._base is not None):
        return leaf.detach()
    return leaf

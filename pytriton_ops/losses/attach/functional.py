"""Ties losses and unused parameters to a layer's output, so that its backward reaches them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from pytriton_ops.losses.attach.eager import carry
from pytriton_ops.losses.attach.traced import attach_traced, keep_traced
from pytriton_ops.losses.checks import FLOATS, check_number, check_scalar_tensor, check_tensor
from pytriton_ops.losses.scale import LossScale
from pytriton_ops.runtime import torch_private

Output = TypeVar("Output")


def attach_loss(output: Output, loss: Tensor, scale: float | Tensor | LossScale = 1.0) -> Output:
    """Returns `output`, such that backward through it also sends `scale` into `loss`.

    That happens once per call of this function, whichever tensors of the result are used, and in
    however many backward calls. The result shares the memory of `output`, but holds no view.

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
    if torch.compiler.is_compiling():
        return _map_carriers(output, lambda carriers: attach_traced(carriers, loss, value))

    shape, dtype, device = loss.shape, loss.dtype, loss.device

    def make_gradients() -> list[Tensor]:
        if isinstance(value, Tensor):  # a copy, since autograd may keep it or add to it
            return [value.detach().to(dtype, copy=True).reshape(()).expand(shape)]
        return [torch.full(shape, value, dtype=dtype, device=device)]

    riders = [loss] if loss.requires_grad else []
    return _map_carriers(output, lambda carriers: carry(carriers, riders, make_gradients))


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
    riders = [tensor for tensor in given if tensor.requires_grad]
    if torch.compiler.is_compiling():
        return _map_carriers(output, lambda carriers: keep_traced(carriers, riders))

    templates = [rider.detach() for rider in riders]

    def make_gradients() -> list[Tensor]:
        return [torch.zeros_like(template) for template in templates]

    return _map_carriers(output, lambda carriers: carry(carriers, riders, make_gradients))


def _map_carriers(output: Output, wrap: Callable[[list[Tensor]], Sequence[Tensor]]) -> Output:
    """Replaces the tensors that need a gradient or, if none does, those that could have one."""
    leaves, structure = torch_private.tree_flatten(output)
    floating = [place for place, leaf in enumerate(leaves) if _can_carry(leaf)]
    if not floating:
        held = [str(x.dtype) if isinstance(x, Tensor) else type(x).__name__ for x in leaves]
        raise ValueError(
            f"nothing in output can carry a gradient: it holds {', '.join(held) or 'nothing'}; "
            "expected a floating tensor, alone or in dicts, lists and tuples"
        )
    places = [place for place in floating if leaves[place].requires_grad] or floating
    wrapped = dict(zip(places, wrap([leaves[place] for place in places]), strict=True))
    leaves = [wrapped[i] if i in wrapped else _without_base(x) for i, x in enumerate(leaves)]
    return torch_private.tree_unflatten(leaves, structure)


def _can_carry(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _without_base(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and (torch.compiler.is_compiling() or leaf._base is not None):
        return leaf.detach()
    return leaf

"""Destinations for a weight's gradient other than `weight.grad`. `delivery.py` uses them."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from pytriton_ops.runtime import backward_pass, optimizer_guard, torch_private
from pytriton_ops.runtime.checks import check_info, check_is_local, refuse_type
from pytriton_ops.runtime.live_tensors import pin_address
from pytriton_ops.runtime.problem import TensorInfo

Leaf = Any  # the node that accumulates into a parameter's `grad`; its `variable` is the parameter


class GradientSink(ABC):
    """What `weight_grad_into` takes besides a plain fp32 buffer.

    The defaults suit a destination that the user named in the call: it gets the gradient in every
    pass that wants one, and the user hands it on to the optimizer.
    """

    # Whether it adds without rounding. The forward must then not depend on strides or alignment.
    is_exact = False

    @abstractmethod
    def check(self, weight: Tensor) -> None:
        """Raises if this weight's gradient does not fit. Called before the forward."""

    @abstractmethod
    def destination(self) -> Tensor:
        """The tensor to add into."""

    def memory(self) -> int:
        """What the destination and all its views have in common."""
        return torch_private.storage_id(self.destination())

    def note_forward(self) -> None:  # noqa: B027
        """Called by a compiled forward, in which `check` runs only while it is traced."""

    def accepts(self, leaves: list[Leaf]) -> bool:
        """Whether to take this pass's gradient of a weight that comes from these parameters.

        Otherwise autograd gets an ordinary gradient.
        """
        return True

    def note_added(self, leaves: list[Leaf], weight: Tensor) -> Tensor | None:
        """Called once the gradient is in the destination. Returns what autograd gets instead."""
        for leaf in leaves:
            optimizer_guard.expect_hand_over(leaf.variable, self.destination(), self.memory())
        # autograd.grad, which zero-bubble pipelines call, fails on None.
        return None if backward_pass.wants_everything() else torch.zeros_like(weight)


Into = Tensor | GradientSink | None


def buffer_of(into: Into) -> Tensor | None:
    return into.destination() if isinstance(into, GradientSink) else into


def pinned_buffer_of(into: Into, weight: Tensor | None) -> Tensor | None:
    """For a traced forward. Its backward tells by the weight whether a pass wants this gradient."""
    if (buffer := buffer_of(into)) is not None:
        pin_address(buffer)
        pin_address(weight)
    return buffer


def refuse_into(into: Into, reason: str | None) -> None:
    if into is not None and reason:
        raise RuntimeError(
            f"weight_grad_into is given, but {reason}; expected an ordinary weight gradient"
        )


def check_into(into: object, weight: Tensor | None) -> None:
    name = "weight_grad_into"
    if weight is None:
        raise ValueError(f"{name} is given but weight is None; expected a weight")
    if isinstance(into, GradientSink):
        return into.check(weight)
    if not isinstance(into, Tensor):
        refuse_type(name, into, "a tensor or an ExactSum")
    check_is_local(name, into)
    check_gradient_buffer(TensorInfo.of(into, name), TensorInfo.of(weight))
    if into.requires_grad:
        raise ValueError(f"{name} requires a gradient; expected a plain buffer")


def check_gradient_buffer(buffer: TensorInfo, weight: TensorInfo) -> None:
    check_info(buffer, [torch.float32], weight.device, weight.shape)
    if not buffer.is_dense():
        raise ValueError(
            f"{buffer.name} has strides {buffer.strides}; expected a contiguous tensor"
        )


def part_of(into: Into, weight: Tensor, start: int, length: int) -> Into:
    """The destination for `weight[start : start + length]`, given that for the whole weight."""
    if into is None:
        return None
    check_into(into, weight)
    if isinstance(into, GradientSink):
        return _PartOfSink(into, weight.shape, start, length)
    return into.narrow(0, start, length)


class _PartOfSink(GradientSink):
    def __init__(self, whole: GradientSink, shape: torch.Size, start: int, length: int) -> None:
        self.is_exact = whole.is_exact
        self._whole, self._shape, self._part = whole, shape, (start, length)

    def check(self, weight: Tensor) -> None:
        """The whole weight has been checked."""

    def destination(self) -> Tensor:
        whole = self._whole.destination()
        if whole.is_floating_point():
            return whole.narrow(0, *self._part)
        # Each plane of an exact sum holds the weight flattened.
        return whole.unflatten(1, self._shape).narrow(1, *self._part).flatten(1)

    def accepts(self, leaves: list[Leaf]) -> bool:
        return self._whole.accepts(leaves)

    def note_added(self, leaves: list[Leaf], weight: Tensor) -> Tensor | None:
        return self._whole.note_added(leaves, weight)

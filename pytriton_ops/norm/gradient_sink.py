"""Destinations for the weight gradient other than `weight.grad`."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from pytriton_ops.norm.problem import EXACT_DTYPE, check_gradient_buffer
from pytriton_ops.runtime.checks import check_is_local, refuse_type
from pytriton_ops.runtime.problem import TensorInfo


class GradientSink(ABC):
    """What `weight_grad_into` takes besides a plain fp32 buffer."""

    # Whether the forward must give the same rstd for any strides and alignment.
    layout_independent = False

    @abstractmethod
    def check(self, weight: Tensor) -> None:
        """Raises if this weight's gradient does not fit. Called before the forward."""

    @abstractmethod
    def destination(self) -> Tensor | None:
        """The tensor to add into, asked for in each backward pass that wants the gradient.

        With None, autograd gets an ordinary gradient.
        """

    def placeholder(self) -> Tensor | None:
        """What autograd gets in place of the gradient, once that has been added."""
        return None


Into = Tensor | GradientSink | None


def buffer_of(into: Into) -> Tensor | None:
    return into.destination() if isinstance(into, GradientSink) else into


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
        self.layout_independent = whole.layout_independent
        self._whole, self._shape, self._part = whole, shape, (start, length)

    def check(self, weight: Tensor) -> None:
        """The whole weight has been checked."""

    def destination(self) -> Tensor | None:
        whole = self._whole.destination()
        if whole is not None and whole.dtype == EXACT_DTYPE:  # its planes hold the weight flattened
            return whole.unflatten(1, self._shape).narrow(1, *self._part).flatten(1)
        return None if whole is None else whole.narrow(0, *self._part)

    def placeholder(self) -> Tensor | None:
        whole = self._whole.placeholder()
        return None if whole is None else whole.narrow(0, *self._part)

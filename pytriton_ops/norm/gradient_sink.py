"""Destinations for the weight gradient other than `weight.grad`."""

from abc import ABC, abstractmethod

from torch import Tensor

from pytriton_ops.norm.problem import check_gradient_buffer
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

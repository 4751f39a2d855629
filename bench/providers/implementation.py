"""The form in which every provider is run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import gpusim
from bench import reference
from bench.cases import Case
from bench.inputs import Inputs
from bench.providers import Unavailable

Outputs = tuple[Tensor, ...]
Gradients = tuple[Tensor | None, ...]


class Implementation:
    """An operation as its users call it, with autograd.

    Args:
        function: Takes `Inputs.tensors`.
        own_host_code: False where the benchmark's glue calls the kernels, so that an eager time
            would say nothing about the provider.
        is_compiled: Whether it goes through `torch.compile`.
        overwrites_inputs: Whether its forward destroys them.
        synchronises: Whether it waits for the device, so that no CUDA graph can hold it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        own_host_code: bool = True,
        is_compiled: bool = False,
        overwrites_inputs: bool = False,
        synchronises: bool = False,
    ) -> None:
        self._function = function
        self.own_host_code = own_host_code
        self.is_compiled = is_compiled
        self.overwrites_inputs = overwrites_inputs
        self.synchronises = synchronises

    def forward(self, inputs: Inputs) -> Outputs:
        outputs = self._function(*inputs.tensors)
        return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)

    def backward(self, inputs: Inputs, outputs: Outputs) -> Gradients:
        """Repeatable, and adds to no `.grad`, so that only the provider's own kernels run."""
        differentiable = outputs[: len(inputs.output_grads)]
        return torch.autograd.grad(
            differentiable, inputs.leaves, inputs.output_grads, retain_graph=True
        )

    def completed(self, gradients: Gradients) -> Gradients:
        """Fills in what the first backward pass left in a buffer."""
        return gradients

    def check(self, case: Case, inputs: Inputs, device: str | None = None) -> None:
        """Runs both passes once, and holds their results to float64."""
        outputs = self.forward(inputs)
        gradients = self.completed(self.backward(inputs, outputs))
        reference.check(case, inputs, (*outputs, *gradients), device)


def after_add(norm: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Outputs]:
    """The residual add, for a provider that does not fuse it."""

    def add_then_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Outputs:
        total = x + residual
        return norm(total, weight), total

    return add_then_norm


def with_output_layer(
    case: Case, loss: Callable[[Tensor, Tensor], Tensor]
) -> Callable[..., Tensor]:
    """A cross entropy of logits, after the case's output layer if it has one."""
    if case.operation == "ce":
        return loss
    return lambda hidden, weight, labels: loss(hidden @ weight.T, labels)


def require_real_gpu() -> None:
    if gpusim.is_active():
        raise Unavailable("the simulator cannot run its kernels")

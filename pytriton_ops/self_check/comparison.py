"""Runs one operation forward and backward, and measures how far two runs are apart."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytriton_ops.operations.entry import Inputs, Operation

Results = dict[str, Tensor]

# The relative error that a row may have: twice one rounding in a 16-bit type, and in fp32 what sums
# and approximate functions may lose.
_LIMITS = {torch.bfloat16: 2.0**-7, torch.float16: 2.0**-10, torch.float32: 2.0**-15}


class Difference(NamedTuple):
    """That of the result which is closest to its limit, or furthest past it."""

    share_of_limit: float
    name: str
    error: float


def inputs_of(operation: Operation) -> Inputs:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return operation.inputs(operation.size, **operation.options)


def run(
    function: Callable[..., Any],
    operation: Operation,
    inputs: Inputs,
    device: torch.device | str,
    in_float64: bool = False,
) -> Results:
    """The results and the inputs' gradients, of a function that stands for the operation."""
    placed = {name: _placed(tensor, device, in_float64) for name, tensor in inputs.tensors.items()}
    returned = function(**placed, **operation.options)
    outputs = (returned,) if isinstance(returned, Tensor) else returned
    results = dict(zip(operation.outputs, outputs, strict=False))  # an option may leave some out
    if grads := [grad.to(each) for grad, each in zip(inputs.output_grads, outputs, strict=False)]:
        torch.autograd.backward(outputs[: len(grads)], grads)
    for name, leaf in placed.items():
        if leaf.requires_grad:
            results[f"{name}.grad"] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    return {name: result.detach() for name, result in results.items()}


def true_results(
    operation: Operation, inputs: Inputs, device: torch.device | str = "cpu"
) -> Results:
    return run(operation.reference, operation, inputs, device, in_float64=True)


def difference(found: Results, expected: Results, slack: float = 1.0) -> Difference:
    differences = []
    for name, true in expected.items():
        result = found[name]
        if result.shape != true.shape:
            raise ValueError(f"{name} has shape {list(result.shape)}; expected {list(true.shape)}")
        error = worst_row_error(result.cpu(), true.cpu())
        if result.is_floating_point():
            share = error / (slack * _LIMITS[result.dtype])
        else:
            share = math.inf if error else 0.0
        differences.append(Difference(share, name, error))
    return max(differences)


def worst_row_error(found: Tensor, expected: Tensor) -> float:
    """Relative to each row's norm, so a row that should be zeros must be. A NaN gives infinity."""
    found, expected = torch.atleast_1d(found.double(), expected.double())
    error, size = (found - expected).norm(dim=-1), expected.norm(dim=-1)
    relative = (error / size).masked_fill(error == 0, 0)
    return relative.nan_to_num(math.inf, math.inf).max().item()


def _placed(tensor: Tensor, device: torch.device | str, in_float64: bool) -> Tensor:
    dtype = torch.float64 if in_float64 and tensor.is_floating_point() else tensor.dtype
    copy = tensor.detach().to(device, dtype, copy=True)
    return torch.nn.Parameter(copy) if tensor.requires_grad else copy

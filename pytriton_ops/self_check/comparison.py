"""Runs one operation forward and backward, and measures how far two runs are apart."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Inputs = dict[str, Tensor]
Results = dict[str, Tensor]

# The relative error that a row may have: twice one rounding in a 16-bit type, and in fp32 what sums
# and approximate functions may lose.
_LIMITS = {torch.bfloat16: 2.0**-7, torch.float16: 2.0**-10, torch.float32: 2.0**-15}


@dataclass(frozen=True)
class Operation:
    """Each function takes the inputs as keywords, and gives results under the same names.

    The gradients of the inputs that require one are checked too.
    """

    name: str
    make_inputs: Callable[[], Inputs]  # on the CPU, from torch's default generator
    ours: Callable[..., Results]  # also takes `backend`
    definition: Callable[..., Results]  # in plain operators, to be run in float64
    transformer_engine: Callable[..., Results] | None = None
    obstacle: Callable[[torch.device], str | None] = lambda _: None  # to its kernels on a device


class Difference(NamedTuple):
    """That of the result which is closest to its limit, or furthest past it."""

    share_of_limit: float
    name: str
    error: float


def inputs_of(operation: Operation) -> Inputs:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return operation.make_inputs()


def run(
    function: Callable[..., Results], inputs: Inputs, device: torch.device, in_float64: bool = False
) -> Results:
    """The function's results and its inputs' gradients, on the CPU."""
    placed = {name: _placed(tensor, device, in_float64) for name, tensor in inputs.items()}
    results = function(**placed)
    if leaves := {name: tensor for name, tensor in placed.items() if tensor.requires_grad}:
        outputs = [result for result in results.values() if result.requires_grad]
        torch.autograd.backward(outputs, _incoming_gradients(outputs))
        for name, leaf in leaves.items():
            results[f"{name}.grad"] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    return {name: result.detach().cpu() for name, result in results.items()}


def difference(found: Results, expected: Results, slack: float = 1.0) -> Difference:
    differences = []
    for name, true in expected.items():
        result = found[name]
        if result.shape != true.shape:
            raise ValueError(f"{name} has shape {list(result.shape)}; expected {list(true.shape)}")
        error = _worst_row_error(result, true)
        if result.is_floating_point():
            share = error / (slack * _LIMITS[result.dtype])
        else:
            share = math.inf if error else 0.0
        differences.append(Difference(share, name, error))
    return max(differences)


def _placed(tensor: Tensor, device: torch.device, in_float64: bool) -> Tensor:
    dtype = torch.float64 if in_float64 and tensor.is_floating_point() else tensor.dtype
    copy = tensor.detach().to(device, dtype, copy=True)
    return torch.nn.Parameter(copy) if tensor.requires_grad else copy


def _incoming_gradients(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The same in every run. They are multiples of 1/32, which every dtype holds exactly."""
    generator = torch.Generator().manual_seed(1)
    odd = (2 * torch.randint(-32, 32, each.shape, generator=generator) + 1 for each in outputs)
    return [(values / 32).to(each) for values, each in zip(odd, outputs, strict=True)]


def _worst_row_error(found: Tensor, expected: Tensor) -> float:
    """Relative to each row's norm, so a row that should be zeros must be. A NaN gives infinity."""
    found, expected = torch.atleast_1d(found.double(), expected.double())
    error, size = (found - expected).norm(dim=-1), expected.norm(dim=-1)
    relative = (error / size).masked_fill(error == 0, 0)
    return relative.nan_to_num(math.inf, math.inf).max().item()

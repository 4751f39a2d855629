"""Checks a provider's results against float64, before anything about it is measured."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from bench.cases import Case
from bench.inputs import Inputs, work_device
from pytriton_ops.operations import entry
from pytriton_ops.operations.fp8 import dequantized
from pytriton_ops.self_check.comparison import true_results, worst_row_error


class WrongResult(Exception):
    pass


def check(
    case: Case, inputs: Inputs, results: Sequence[Tensor | None], device: str | None = None
) -> None:
    """`results` are the outputs and then the gradients; None stands for one that is not checked."""
    device = device or work_device()
    if case.fp8:
        return _check_fp8(case, inputs, [each for each in results if each is not None], device)
    trained = [n for n, x in zip(inputs.names, inputs.tensors, strict=True) if x.requires_grad]
    outputs, gradients = results[: -len(trained)], results[-len(trained) :]
    if case.operation == "mtp":  # providers give each depth's labels alone
        outputs = [outputs[0], torch.stack([each for each in outputs[1:] if each is not None])]
    found = dict(zip(case.entry().outputs, outputs, strict=False))
    found |= {f"{name}.grad": each for name, each in zip(trained, gradients, strict=True)}
    for name, rows, expected in _expected(case, inputs, device):
        if (result := found.get(name)) is not None:
            check_one(name, result if rows is None else result[rows], expected, case.torch_dtype)


def check_one(name: str, result: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Holds a result that was computed from inputs of this dtype to its true value.

    Each row's relative error may be 2 ulp of a 16-bit type, which allows for peers that round
    several times, or 256 ulp of fp32, which allows for long sums.
    """
    if result.shape != expected.shape:
        raise WrongResult(f"{name} has shape {tuple(result.shape)}")
    ulps = (256 if dtype == torch.float32 else 2) if expected.is_floating_point() else 0
    tolerance = ulps * torch.finfo(dtype).eps
    if (error := worst_row_error(result.detach().to(expected.device), expected)) > tolerance:
        raise WrongResult(
            f"{name} is off by {error:.2g} of its size; expected at most {tolerance:.2g}"
        )


def _expected(
    case: Case, inputs: Inputs, device: str
) -> Iterator[tuple[str, slice | None, Tensor]]:
    """Some rows at a time, since the largest case would take tens of gigabytes in float64."""
    operation, whole = case.entry(), _named(inputs, device)
    if not operation.is_by_rows:
        yield from ((n, None, each) for n, each in true_results(operation, whole, device).items())
        return
    # A CPU is quickest within its cache, but each piece has to copy an output layer's weight.
    elements = 2**25 if device != "cpu" else 2**21 if case.is_cross_entropy else 2**17
    count = len(inputs.tensors[0])
    step, weight_grad = max(1, elements * count // case.elements), None
    for rows in (slice(start, start + step) for start in range(0, count, step)):
        tensors = {n: each if n == "weight" else each[rows] for n, each in whole.tensors.items()}
        piece = entry.Inputs(tensors, tuple(grad[rows] for grad in whole.output_grads))
        for name, value in true_results(operation, piece, device).items():
            if name == "weight.grad":
                weight_grad = value if weight_grad is None else weight_grad.add_(value)
            else:
                yield name, rows, value
    if weight_grad is not None:
        yield "weight.grad", None, weight_grad


def _named(inputs: Inputs, device: str) -> entry.Inputs:
    tensors = (x.detach().to(device).requires_grad_(x.requires_grad) for x in inputs.tensors)
    grads = tuple(grad.to(device) for grad in inputs.output_grads)
    return entry.Inputs(dict(zip(inputs.names, tensors, strict=True)), grads)


def _check_fp8(case: Case, inputs: Inputs, results: Sequence[Tensor], device: str) -> None:
    """An element may be off by half a step of E4M3 after one of bf16, or by a subnormal's."""
    assert case.fp8
    operation = case.entry()
    x, weight = (tensor.detach().to(device).double() for tensor in inputs.tensors)
    y, *_ = operation.reference(x, weight, **operation.options)
    bound = y.abs() * (2**-4 + 2**-7) + y.abs().max() * 2**-14
    copies = dequantized(case.fp8.scaling, *(each.to(device) for each in results))
    for name, copy in zip(operation.outputs, copies, strict=False):
        if not ((copy - y).abs() <= bound).all():  # also if it is NaN
            raise WrongResult(f"the {name} copy is off by more than FP8's rounding")

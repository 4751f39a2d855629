"""Checks a provider's results against float64, before anything about it is measured."""

from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from bench.cases import GATED, TOPK, Case
from bench.inputs import AUX_COEFF, DTYPES, EPS, MTP_FACTOR, Z_COEFF, Inputs, work_device
from pytriton_ops.self_check.fp8 import dequantized

# A name, the position among outputs and then gradients, the rows that are meant, and their value.
_Expected = Iterator[tuple[str, int, slice | None, Tensor]]


class WrongResult(Exception):
    pass


def check(
    case: Case, inputs: Inputs, results: Sequence[Tensor | None], device: str | None = None
) -> None:
    """`results` are the outputs and then the gradients; None stands for one that is not checked."""
    device = device or work_device()
    if case.fp8:
        return _check_fp8(case.fp8.scaling, inputs, results, device)
    expectations = _gated if case.operation in GATED else _norm if case.is_norm else _loss
    if case.is_cross_entropy:
        expectations = _cross_entropy
    for name, position, rows, expected in expectations(case, inputs, device):
        if (result := results[position]) is not None:
            check_one(name, result if rows is None else result[rows], expected, DTYPES[case.dtype])


def check_one(name: str, result: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Holds a result that was computed from inputs of this dtype to its true value.

    Each row's relative error may be 2 ulp of a 16-bit type, which allows for peers that round
    several times, or 256 ulp of fp32, which allows for long sums.
    """
    actual = result.detach().to(expected.device)
    if actual.shape != expected.shape:
        raise WrongResult(f"{name} has shape {tuple(actual.shape)}")
    if not expected.is_floating_point():
        if not torch.equal(actual, expected):
            raise WrongResult(f"{name} differs from the reference")
        return
    tolerance = torch.finfo(dtype).eps * (256 if dtype == torch.float32 else 2)
    error = torch.linalg.vector_norm(actual - expected, dim=-1)
    size = torch.linalg.vector_norm(expected, dim=-1)
    if not (error <= tolerance * size).all():  # also if it is NaN
        raise WrongResult(
            f"{name} is off by {(error / size).max():.2g} of its size; "
            f"expected at most {tolerance:.2g}"
        )


def _check_fp8(scaling: str, inputs: Inputs, results: Sequence[Tensor | None], device: str) -> None:
    """An element may be off by half a step of E4M3 after one of bf16, or by a subnormal's."""
    x, weight = (tensor.detach().to(device).double() for tensor in inputs.tensors)
    y = x.mul_((x.square().mean(-1, keepdim=True) + EPS).rsqrt()).mul_(weight)
    bound = y.abs() * (2**-4 + 2**-7) + y.abs().max() * 2**-14
    copies = dequantized(scaling, *(each.to(device) for each in results if each is not None))
    for name, copy in zip(("rowwise", "columnwise"), copies, strict=False):
        if not ((copy - y).abs() <= bound).all():  # also if it is NaN
            raise WrongResult(f"the {name} copy is off by more than FP8's rounding")


def _norm(case: Case, inputs: Inputs, device: str) -> _Expected:
    """A piece at a time, since the largest case would take tens of gigabytes in float64."""
    *terms, weight = (tensor.detach().to(device) for tensor in inputs.tensors)
    output_grads = [grad.to(device) for grad in inputs.output_grads]
    weight = weight.double()
    dweight = torch.zeros_like(weight)
    step = max(1, 2 ** (17 if device == "cpu" else 25) // terms[0][0].numel())
    for start in range(0, len(terms[0]), step):
        rows = slice(start, start + step)
        # The sum is normalised as it is stored.
        x = (terms[0][rows] + terms[1][rows] if len(terms) == 2 else terms[0][rows]).double()
        dy = output_grads[0][rows].double()
        rstd = (x.square().mean(-1, keepdim=True) + EPS).rsqrt()
        xhat, dxhat = x * rstd, dy * weight
        dx = rstd * (dxhat - xhat * (dxhat * xhat).mean(-1, keepdim=True))
        dweight += (dy * xhat).sum_to_size(weight.shape)
        yield "y", 0, rows, xhat * weight
        if case.operation == "add":
            dx += output_grads[1][rows]
            yield "the sum", 1, rows, x
            yield "the residual's gradient", -2, rows, dx
        yield "dx", len(terms), rows, dx
    yield "dweight", -1, None, dweight


def _gated(case: Case, inputs: Inputs, device: str) -> _Expected:
    """A piece at a time too, with the derivatives from autograd."""
    *tensors, weight = (tensor.detach().to(device) for tensor in inputs.tensors)
    dy, weight = inputs.output_grads[0].to(device), weight.double().requires_grad_()
    step = max(1, 2 ** (17 if device == "cpu" else 25) // case.width)
    for start in range(0, case.rows, step):
        rows = slice(start, start + step)
        leaves = [tensor[rows].double().requires_grad_() for tensor in tensors]
        factor = torch.nn.functional.silu(leaves[1]) if case.has_gate else 1
        before, after = (1, factor) if case.operation == "gated" else (factor, 1)
        h = (leaves[0] * before).unflatten(1, (-1, case.group_size or case.width))
        y = (h * (h.square().mean(-1, keepdim=True) + EPS).rsqrt()).flatten(1) * weight * after
        y.backward(dy[rows].double())
        yield "y", 0, rows, y.detach()
        for position, (name, leaf) in enumerate(zip(("dx", "dgate"), leaves, strict=False), 1):
            yield name, position, rows, cast(Tensor, leaf.grad)
    yield "dweight", -1, None, cast(Tensor, weight.grad)


def _cross_entropy(case: Case, inputs: Inputs, device: str) -> _Expected:
    """Likewise a piece at a time."""
    source, *weights, labels = (tensor.detach().to(device) for tensor in inputs.tensors)
    weights = [weight.double().requires_grad_() for weight in weights]
    loss_grad = inputs.output_grads[0].to(device).double()
    step = max(1, 2 ** (21 if device == "cpu" else 25) // case.width)
    for start in range(0, case.rows, step):
        rows = slice(start, start + step)
        leaf = source[rows].double().requires_grad_()
        logits = leaf @ weights[0].T if weights else leaf
        losses = torch.nn.functional.cross_entropy(logits, labels[rows], reduction="none")
        losses.backward(loss_grad[rows])
        assert leaf.grad is not None
        yield "the losses", 0, rows, losses.detach()
        yield "the input's gradient", 1, rows, leaf.grad
    for weight in weights:
        assert weight.grad is not None
        yield "the weight's gradient", 2, None, weight.grad


def _loss(case: Case, inputs: Inputs, device: str) -> _Expected:
    tensors = [tensor.detach().to(device) for tensor in inputs.tensors]
    for position, tensor in enumerate(inputs.tensors):
        if tensor.requires_grad:
            tensors[position] = tensors[position].double().requires_grad_()
    outputs = {"router": _router, "balance": _balance, "mtp": _mtp}[case.operation](tensors)
    grads = torch.autograd.grad(
        outputs[: len(inputs.output_grads)],
        [tensor for tensor in tensors if tensor.requires_grad],
        [grad.to(device).double() for grad in inputs.output_grads],
    )
    for position, value in enumerate((*outputs, *grads)):
        name = f"output {position}" if position < len(outputs) else "a gradient"
        yield name, position, None, value.detach()


def _router(tensors: list[Tensor]) -> list[Tensor]:
    (logits,) = tensors
    counts = (logits >= logits.topk(TOPK).values[:, -1:]).sum(0)
    return [*_balance([logits.softmax(-1), counts]), Z_COEFF * logits.logsumexp(-1).square().mean()]


def _balance(tensors: list[Tensor]) -> list[Tensor]:
    probs, counts = tensors
    tokens, experts = probs.shape
    return [AUX_COEFF * experts * (counts.double() / (TOPK * tokens) * probs.mean(0)).sum()]


def _mtp(tensors: list[Tensor]) -> list[Tensor]:
    labels, mask, *losses = tensors

    def shifted(tensor: Tensor, places: int) -> Tensor:
        return torch.nn.functional.pad(tensor[:, places:], (0, places))

    masks = [shifted(mask, depth + 1).double() for depth in range(len(losses))]
    means = [(m * loss).sum() / m.sum().clamp(min=1) for m, loss in zip(masks, losses, strict=True)]
    all_labels = [shifted(labels, depth + 1) for depth in range(len(losses))]
    return [MTP_FACTOR * torch.stack(means).mean(), *all_labels]

"""The output layer's matrix products, for some of its classes. Each is a host step of a plan.

A buffer of logits may be wider than the classes in it, so that its rows stay aligned. Every product
has an `out`, which keeps autocast away.
"""

import torch
from torch import Tensor


def project(
    classes: slice, hidden: Tensor, weight: Tensor, logits: Tensor, bias: Tensor | None = None
) -> None:
    out, rows = _in_use(logits, classes), weight[classes].to(hidden.dtype)
    if out.dtype != hidden.dtype and _accumulates_in_fp16(hidden):
        hidden, rows = hidden.float(), rows.float()
    if bias is None:
        _write_product(out, hidden, rows.T)
    elif out.dtype == hidden.dtype:
        torch.addmm(bias[classes].to(out.dtype), hidden, rows.T, out=out)
    else:
        _add_product(out.copy_(bias[classes]), hidden, rows.T)


def write_hidden_grad(classes: slice, logits_grad: Tensor, weight: Tensor, grad: Tensor) -> None:
    _write_product(grad, _in_use(logits_grad, classes), weight[classes].to(logits_grad.dtype))


def add_hidden_grad(classes: slice, logits_grad: Tensor, weight: Tensor, total: Tensor) -> None:
    _add_product(total, _in_use(logits_grad, classes), weight[classes].to(logits_grad.dtype))


def write_weight_grad(classes: slice, logits_grad: Tensor, hidden: Tensor, grad: Tensor) -> None:
    _write_product(grad[classes], _in_use(logits_grad, classes).T, hidden)


def add_weight_grad(classes: slice, logits_grad: Tensor, hidden: Tensor, into: Tensor) -> None:
    _add_product(into[classes], _in_use(logits_grad, classes).T, hidden)


def write_bias_grad(classes: slice, logits_grad: Tensor, grad: Tensor) -> None:
    torch.sum(_in_use(logits_grad, classes), 0, out=grad[classes])


def _in_use(logits: Tensor, classes: slice) -> Tensor:
    return logits[:, : classes.stop - classes.start]


def _accumulates_in_fp16(operand: Tensor) -> bool:
    """The user has asked for that, and torch then refuses an fp32 result."""
    return operand.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation


def _write_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    if out.dtype == left.dtype:
        torch.mm(left, right, out=out)
    elif out.dtype == torch.float32 and not _accumulates_in_fp16(left):
        torch.mm(left, right, out_dtype=out.dtype, out=out)
    else:
        out.copy_(torch.mm(left, right, out=left.new_empty(out.shape)))


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """The product of 16-bit matrices is not rounded to 16 bits, unless the user asks for that."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif _accumulates_in_fp16(left):
        total.add_(torch.mm(left, right, out=left.new_empty(total.shape)))
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)

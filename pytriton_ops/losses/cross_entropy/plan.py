"""Both forms of the cross entropy as kernel launches and, for the output layer, matrix products."""

import math
from functools import partial

import torch
from torch import Tensor

from pytriton_ops.losses.cross_entropy.launches import Gradients, Scans
from pytriton_ops.losses.cross_entropy.problem import (
    BackwardProblem,
    ForwardProblem,
    LinearBackwardProblem,
    LinearForwardProblem,
)
from pytriton_ops.runtime.plan import Plan
from pytriton_ops.runtime.problem import TensorInfo, TensorSpec


def forward(problem: ForwardProblem, plan: Plan) -> list[TensorInfo | None]:
    results, classes = [plan.new(like) for like in problem.results()], slice(0, problem.classes)
    if problem.rows:
        scans = Scans(problem, plan, [classes])
        scans.add(problem.logits, classes)
        scans.finish(*results)  # type: ignore[arg-type]
    return results


def backward(problem: BackwardProblem, plan: Plan) -> list[TensorInfo]:
    grad = plan.new(*problem.results())
    if grad.elements:
        Gradients(problem, plan).write(
            problem.logits, slice(0, problem.classes), problem.width, grad
        )
    return [grad]


def linear_forward(problem: LinearForwardProblem, plan: Plan) -> list[TensorInfo | None]:
    results = [plan.new(like) for like in problem.results()]
    if problem.rows:
        hidden = _as_matrix(problem.hidden, plan)
        logits = plan.new(TensorSpec((problem.rows, problem.slice_width), problem.dtype))
        scans = Scans(problem, plan, problem.slices)
        for classes in problem.slices:
            plan.on_host(partial(_project, classes), hidden, problem.weight, logits)
            scans.add(logits, classes)
        scans.finish(*results)  # type: ignore[arg-type]
    return results


def linear_backward(problem: LinearBackwardProblem, plan: Plan) -> list[TensorInfo | None]:
    hidden_like, weight_like = problem.results()
    if not problem.rows:
        return [plan.new(hidden_like), weight_like and plan.zeros(weight_like)]

    weight, into = problem.weight, problem.weight_grad_into
    weight_grad = plan.new(weight_like)
    if weight_grad and problem.classes < problem.width:
        plan.on_host(lambda grad: grad[problem.classes :].zero_(), weight_grad)
    # The hidden state's gradient is written last. Until then its memory holds the hidden state.
    hidden_grad = plan.new(TensorSpec(problem.hidden.shape, problem.dtype))
    without_ignored = partial(_without_ignored_rows, problem.options.ignore_index)
    plan.on_host(without_ignored, problem.hidden, problem.labels, problem.loss_grad, hidden_grad)
    hidden = _as_matrix(hidden_grad, plan)
    total = plan.zeros(TensorSpec(hidden.shape, torch.float32)) if hidden_like else None

    logits = plan.new(TensorSpec((problem.rows, problem.slice_width), problem.dtype))
    gradients = Gradients(problem, plan)
    for classes in problem.slices:
        plan.on_host(partial(_project, classes), hidden, weight, logits)
        gradients.write(logits, classes, classes.stop - classes.start, logits)
        if total:
            plan.on_host(partial(_add_hidden_grad, classes), logits, weight, total)
        if weight_grad:
            plan.on_host(partial(_write_weight_grad, classes), logits, hidden, weight_grad)
        elif into and problem.wants_weight:
            plan.on_host(partial(_add_weight_grad, classes), logits, hidden, into)
    if total:
        plan.on_host(Tensor.copy_, hidden, total)
    return [hidden_grad if total else None, weight_grad]


def _as_matrix(hidden: TensorInfo, plan: Plan) -> TensorInfo:
    shape = math.prod(hidden.shape[:-1]), hidden.shape[-1]
    return hidden._replace(shape=shape, name=plan.on_host(lambda each: each.reshape(shape), hidden))


def _without_ignored_rows(
    ignore_index: int, hidden: Tensor, labels: Tensor, loss_grad: Tensor, out: Tensor
) -> None:
    """Their logits' gradient is zero, but zero times a NaN would still reach the weight's."""
    counts = (labels != ignore_index) & (loss_grad != 0)
    torch.where(counts[..., None], hidden, hidden.new_zeros(()), out=out)


def _in_use(logits: Tensor, classes: slice) -> Tensor:
    """The last slice is narrower than the buffer, whose rows stay aligned for the products."""
    return logits[:, : classes.stop - classes.start]


def _project(classes: slice, hidden: Tensor, weight: Tensor, logits: Tensor) -> None:
    torch.mm(hidden, weight[classes].T, out=_in_use(logits, classes))


def _add_hidden_grad(classes: slice, logits_grad: Tensor, weight: Tensor, total: Tensor) -> None:
    _add_product(total, _in_use(logits_grad, classes), weight[classes])


def _write_weight_grad(classes: slice, logits_grad: Tensor, hidden: Tensor, grad: Tensor) -> None:
    torch.mm(_in_use(logits_grad, classes).T, hidden, out=grad[classes])


def _add_weight_grad(classes: slice, logits_grad: Tensor, hidden: Tensor, into: Tensor) -> None:
    _add_product(into[classes], _in_use(logits_grad, classes).T, hidden)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """The product of 16-bit matrices is not rounded to 16 bits, unless the user asks for that."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif left.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        # torch then refuses an fp32 result. `out` keeps autocast away, as in the other products.
        total.add_(torch.mm(left, right, out=left.new_empty(total.shape)))
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)

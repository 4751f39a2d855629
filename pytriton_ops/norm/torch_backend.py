"""RMSNorm in torch operators, with the kernels' order of roundings."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from pytriton_ops.norm.exact import digits
from pytriton_ops.norm.problem import Activation, BackwardProblem, ForwardProblem, NormProblem
from pytriton_ops.runtime.floats import Float


def forward(
    problem: ForwardProblem,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: Float,
    gate: Tensor | None = None,
    **_unused: Any,
) -> tuple[Tensor | None, ...]:
    dtype, summed = _working_dtype(problem), None
    if problem.stores_sum:
        x = x if residual is None else x.to(dtype) + residual.to(dtype)
        x = summed = _stored(x, problem.x.shape, problem.normalized_dtype)
    rows = _as_rows(problem, x, dtype)
    if gate is not None:
        gate = activated(_as_rows(problem, gate, dtype), problem.options.activation)
        rows = rows * gate if problem.gates_first else rows
    mean_square = _row_means(problem, rows.square())
    rstd = torch.rsqrt(mean_square + eps)
    y = _rounded_xhat(problem, rows, rstd)
    if weight is not None:
        y = y * _gamma(problem, weight, dtype)
    if gate is not None and problem.gates_last:
        y = (_rounded(y, x.dtype) if problem.rounds_before_gate else y) * gate
    rstd = _stored(rstd, problem.rstd_shape, problem.rstd_dtype)
    return _stored(y, problem.x.shape, problem.out_dtype), rstd, summed


def backward(
    problem: BackwardProblem,
    dy: Tensor,
    x: Tensor,
    gate: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    add: Tensor | None,
    weight_grad_into: Tensor | None,
) -> tuple[Tensor | None, ...]:
    dtype, wanted = _working_dtype(problem), problem.wanted
    rstd = rstd.reshape(*problem.rstd_shape, 1)
    rows = inputs = _as_rows(problem, x, dtype)
    dweighted = dy = _as_rows(problem, dy, dtype)
    gamma = None if weight is None else _gamma(problem, weight, dtype)
    if gate is not None:
        gate = _as_rows(problem, gate, dtype)
        factor = activated(gate, problem.options.activation)
        slope = _slope(gate, problem.options.activation)
        rows, dweighted = (rows * factor, dy) if problem.gates_first else (rows, dy * factor)
    xhat = rows * rstd
    dx = second_dx = dweight = None

    if wanted.dx_dtype or wanted.second_dx_dtype:
        dxhat = dweighted if gamma is None else dweighted * gamma
        first = rstd * (dxhat - xhat * (dxhat * xhat).mean(-1, keepdim=True))
        if add is not None:
            first = first + _as_rows(problem, add, dtype)
        second = first
        if problem.gates_first:
            first, second = first * factor, first * inputs * slope
        elif problem.gates_last:
            second = (dy if gamma is None else dy * gamma) * xhat * slope
        if wanted.dx_dtype:
            dx = _stored(first, x.shape, wanted.dx_dtype)
        if wanted.second_dx_dtype:
            second_dx = _stored(second, x.shape, wanted.second_dx_dtype)

    if wanted.dweight and weight is not None:
        terms = (dweighted * _rounded_xhat(problem, rows, rstd)).view(problem.tokens, problem.width)
        if weight_grad_into is None:
            dweight = _stored(terms.sum(0), weight.shape, weight.dtype)
        elif problem.sums_exactly:
            digits.add_terms(weight_grad_into, terms.float())
        else:
            weight_grad_into.add_(terms.sum(0).view_as(weight_grad_into))
    return dx, second_dx, dweight


def activated(gate: Tensor, activation: Activation) -> Tensor:
    return torch.nn.functional.silu(gate) if activation == "silu" else gate.sigmoid()


def _slope(gate: Tensor, activation: Activation) -> Tensor:
    """The activation's derivative. 1 - sigmoid(gate) would cancel for a large gate."""
    sigmoid = gate.sigmoid()
    of_sigmoid = sigmoid * (-gate).sigmoid()
    return sigmoid + gate * of_sigmoid if activation == "silu" else of_sigmoid


def _working_dtype(problem: NormProblem) -> torch.dtype:
    return reduce(torch.promote_types, problem.dtypes, torch.float32)


def _as_rows(problem: NormProblem, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The leading dimensions stay apart, since a DTensor may be sharded on any of them."""
    rows = tensor.flatten(-problem.normalized_dims).to(dtype).contiguous()
    return (
        rows.unflatten(-1, (problem.groups, problem.hidden)) if problem.options.group_size else rows
    )


def _row_means(problem: NormProblem, rows: Tensor) -> Tensor:
    if not problem.options.layout_independent:
        return rows.mean(-1, keepdim=True)
    # The order of torch's own sum follows the number of rows. A pair has only one order.
    while (width := rows.shape[-1]) > 1:
        rows = torch.nn.functional.pad(rows, (0, width % 2))
        rows = rows[..., 0::2] + rows[..., 1::2]
    return rows / problem.hidden


def _gamma(problem: NormProblem, weight: Tensor, dtype: torch.dtype) -> Tensor:
    gamma = _as_rows(problem, weight, dtype)
    return gamma + 1 if problem.options.zero_centered_gamma else gamma


def _rounded_xhat(problem: NormProblem, rows: Tensor, rstd: Tensor) -> Tensor:
    """xhat as the weight meets it."""
    if problem.options.rounding == "rstd":
        rstd = _rounded(rstd, problem.rounded_dtype)
    return _rounded(rows * rstd, problem.rounded_dtype)


def _rounded(values: Tensor, dtype: torch.dtype | None) -> Tensor:
    return values if dtype is None else values.to(dtype).to(values.dtype)


def _stored(values: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A contiguous result that is no view."""
    return values.reshape(shape).to(dtype, memory_format=torch.contiguous_format, copy=True)

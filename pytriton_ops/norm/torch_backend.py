"""RMSNorm in plain operators, with the kernels' order of roundings."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from pytriton_ops.norm.exact import digits
from pytriton_ops.norm.problem import BackwardProblem, ForwardProblem, NormProblem


def forward(
    problem: ForwardProblem,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    eps_tensor: Tensor | None,
    **_unused: Any,
) -> tuple[Tensor | None, ...]:
    dtype, summed = _working_dtype(problem), None
    if problem.stores_sum:
        x = x if residual is None else x.to(dtype) + residual.to(dtype)
        x = summed = _stored(x, problem.x.shape, problem.normalized_dtype)
    rows = _as_rows(problem, x, dtype)
    mean_square = _row_means(problem, rows.square())
    rstd = torch.rsqrt(mean_square + (eps if eps_tensor is None else eps_tensor))
    y = _rounded_if_asked(problem, rows * rstd)
    if weight is not None:
        y = y * _gamma(problem, weight, dtype)
    rstd = _stored(rstd, problem.leading_shape, problem.rstd_dtype)
    return _stored(y, problem.x.shape, problem.out_dtype), rstd, summed


def backward(
    problem: BackwardProblem,
    dy: Tensor,
    x: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    add: Tensor | None,
    weight_grad_into: Tensor | None,
    **_unused: Any,
) -> tuple[Tensor | None, ...]:
    dtype, wanted = _working_dtype(problem), problem.wanted
    rstd = rstd.reshape(*problem.leading_shape, 1)
    xhat = _as_rows(problem, x, dtype) * rstd
    dy = _as_rows(problem, dy, dtype)
    dx = second_dx = dweight = None

    if wanted.dx_dtype:
        dxhat = dy if weight is None else dy * _gamma(problem, weight, dtype)
        gradient = rstd * (dxhat - xhat * (dxhat * xhat).mean(-1, keepdim=True))
        if add is not None:
            gradient = gradient + _as_rows(problem, add, dtype)
        dx = _stored(gradient, x.shape, wanted.dx_dtype)
        if wanted.second_dx_dtype:
            second_dx = _stored(gradient, x.shape, wanted.second_dx_dtype)

    if wanted.dweight and weight is not None:
        terms = (dy * _rounded_if_asked(problem, xhat)).view(problem.rows, problem.hidden)
        if weight_grad_into is None:
            dweight = _stored(terms.sum(0), weight.shape, weight.dtype)
        elif problem.sums_exactly:
            digits.add_terms(weight_grad_into, terms.float())
        else:
            weight_grad_into.add_(terms.sum(0).view_as(weight_grad_into))
    return dx, second_dx, dweight


def _working_dtype(problem: NormProblem) -> torch.dtype:
    return reduce(torch.promote_types, problem.dtypes, torch.float32)


def _as_rows(problem: NormProblem, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The leading dimensions stay apart, since a DTensor may be sharded on any of them."""
    return tensor.flatten(-problem.normalized_dims).to(dtype).contiguous()


def _row_means(problem: NormProblem, rows: Tensor) -> Tensor:
    if not problem.options.layout_independent:
        return rows.mean(-1, keepdim=True)
    # The order of torch's own sum follows the number of rows. A pair has only one order.
    while (width := rows.shape[-1]) > 1:
        rows = torch.nn.functional.pad(rows, (0, width % 2))
        rows = rows[..., 0::2] + rows[..., 1::2]
    return rows / problem.hidden


def _gamma(problem: NormProblem, weight: Tensor, dtype: torch.dtype) -> Tensor:
    gamma = weight.flatten().to(dtype)
    return gamma + 1 if problem.options.zero_centered_gamma else gamma


def _rounded_if_asked(problem: NormProblem, xhat: Tensor) -> Tensor:
    if problem.options.round_before_weight:
        return xhat.to(problem.normalized_dtype).to(xhat.dtype)
    return xhat


def _stored(values: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A contiguous result that is no view."""
    return values.reshape(shape).to(dtype, memory_format=torch.contiguous_format, copy=True)

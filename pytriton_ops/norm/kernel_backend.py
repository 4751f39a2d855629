"""Turns a launch plan into a call that only allocates its results and launches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytriton_ops.norm import cuda_tiling, rules, triton_tiling
from pytriton_ops.norm.layout import dense_strides
from pytriton_ops.norm.plan import Kernels, plan_backward, plan_forward
from pytriton_ops.norm.problem import (
    BackwardCall,
    BackwardProblem,
    ForwardCall,
    ForwardProblem,
    Gradients,
    Problem,
)
from pytriton_ops.runtime.device import Device, describe_device
from pytriton_ops.runtime.launch import bind

KERNELS: dict[str, Kernels] = {"cuda": cuda_tiling, "triton": triton_tiling}


def prepare_forward(problem: ForwardProblem, backend: str) -> ForwardCall:
    device = _device(problem)
    run = bind(device, plan_forward(problem, KERNELS[backend], rules.RULES)).run
    index = device.index
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
    new_y = _allocator(problem.x.shape, problem.out_dtype)
    new_rstd = _allocator(problem.leading_shape, torch.float32)
    new_total = _allocator(problem.x.shape, problem.normalized_dtype)
    stores_sum = problem.stores_sum

    def call(
        x: Tensor, residual: Tensor | None, weight: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if current_device() != index:
            return _on_device(index, call, x, residual, weight)
        y, rstd = new_y(), new_rstd()
        total = new_total() if stores_sum else None
        run(current_stream(index), x, residual, weight, y, rstd, total)
        return y, rstd, total

    return call


def prepare_backward(problem: BackwardProblem, backend: str) -> BackwardCall:
    device = _device(problem)
    steps, partial_rows = plan_backward(problem, KERNELS[backend], device, rules.RULES)
    run = bind(device, steps).run
    index = device.index
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
    dx_dtype, second_dx_dtype, _ = problem.wanted
    returned = problem.returned_dweight
    new_dx = _allocator(problem.x.shape, dx_dtype) if dx_dtype else None
    new_second = _allocator(problem.x.shape, second_dx_dtype) if second_dx_dtype else None
    new_dweight = _allocator(returned.shape, returned.dtype) if returned else None
    new_partials = _allocator((partial_rows, problem.hidden), torch.float32)

    def call(
        dy: Tensor,
        x: Tensor,
        rstd: Tensor,
        weight: Tensor | None,
        add: Tensor | None,
        into: Tensor | None,
    ) -> Gradients:
        if current_device() != index:
            return _on_device(index, call, dy, x, rstd, weight, add, into)
        dx = new_dx() if new_dx else None
        second_dx = new_second() if new_second else None
        dweight = new_dweight() if new_dweight else None
        partials = new_partials() if partial_rows else None
        sums = dweight if into is None else into
        run(current_stream(index), dy, x, rstd, weight, add, dx, second_dx, sums, partials)
        return dx, second_dx, dweight

    return call


def _device(problem: Problem) -> Device:
    device = describe_device(problem.x.device.index)
    if problem.options.sm_margin >= device.sm_count:
        raise ValueError(
            f"sm_margin is {problem.options.sm_margin}; expected less than the "
            f"{device.sm_count} SMs of {problem.x.device}"
        )
    return device


def _allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
    """Inductor's allocator, on the current device. It takes half of torch.empty's time."""
    allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return partial(allocate, tuple(shape), dense_strides(shape), dtype)


def _on_device(index: int, call: Callable[..., Any], *tensors: Tensor | None) -> Any:
    with torch.cuda.device(index):
        return call(*tensors)

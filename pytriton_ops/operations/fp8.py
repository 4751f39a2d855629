"""The norm with FP8 output. Its inputs give a y that FP8 holds, which must come back unchanged."""

from typing import Any

import torch
from torch import Tensor

import pytriton_ops as ops
from pytriton_ops.operations.entry import Floor, Inputs, Size


def inputs(size: Size, scaling: str, **_: Any) -> Inputs:
    """Each row of x has a root mean square that is a power of two. The width is a multiple of 8."""
    rows, width, dtype = size
    sizes = torch.tensor([1, 1, 1, 1, 1, 3, 3, 3.0]).repeat(width // 8)
    x = sizes[torch.rand(rows, width).argsort()] * torch.randn(rows, width).sign()
    x *= 2.0 ** torch.randint(-4, 4, (rows, 1))
    weight = 2.0 ** (torch.arange(width) // 32 - torch.randint(3, (width,)))
    state = {"scale": torch.full((1,), 2.0), "amax": torch.zeros(1)} if scaling == "delayed" else {}
    return Inputs({"x": x.to(dtype), "weight": weight.to(dtype), **state})


def floor(size: Size, columnwise: bool, **_: Any) -> Floor:
    """x, and a byte an element for each copy."""
    return Floor(size.rows * size.width * (size.dtype.itemsize + 1 + columnwise), 0)


def there_and_back(scaling: Any, **arguments: Any) -> tuple[Tensor, ...]:
    q = ops.quantized_rms_norm(scaling=scaling, **arguments)
    return *dequantized(scaling, *[each for each in q[:4] if each is not None]), q.rstd


def dequantized(scaling: str, data: Tensor, scale_inv: Tensor, *columnwise: Tensor) -> list[Tensor]:
    """Each copy of a matrix as [M, H] in fp32. MXFP8's scales must be compact."""

    def of_lines(lines: Tensor, scales: Tensor) -> Tensor:
        if scaling == "block":
            scales = scales.T.repeat_interleave(128, 1)
        elif scaling == "mxfp8":
            scales = torch.exp2(scales.float() - 127).repeat_interleave(32, 1)
        return lines.float() * torch.atleast_2d(scales)[: lines.shape[0], : lines.shape[1]]

    copies = [of_lines(data, scale_inv)]
    if columnwise:
        copies.append(of_lines(*(each.T if scaling == "mxfp8" else each for each in columnwise)).T)
    return copies

"""The FP8 entries. Their y is one that FP8 holds exactly, so it must come back unchanged."""

from typing import Any

import torch
from torch import Tensor

import pytriton_ops as ops
from pytriton_ops.norm.quantized.problem import Scaling
from pytriton_ops.self_check.comparison import Inputs, Results

_ROWS, _HIDDEN = 160, 224  # both end in a part of a block


def inputs() -> Inputs:
    """Each row of x has a root mean square that is a power of two."""
    sizes = torch.tensor([1, 1, 1, 1, 1, 3, 3, 3.0]).repeat(_HIDDEN // 8)
    x = sizes[torch.rand(_ROWS, _HIDDEN).argsort()] * torch.randn(_ROWS, _HIDDEN).sign()
    x *= 2.0 ** torch.randint(-4, 4, (_ROWS, 1))
    weight = 2.0 ** (torch.arange(_HIDDEN) // 32 - torch.randint(3, (_HIDDEN,)))
    return {"x": x.bfloat16(), "weight": weight.bfloat16()}


def ours(scaling: Scaling, backend: Any, x: Tensor, weight: Tensor) -> Results:
    options: dict[str, Any] = {}
    if scaling == "delayed":
        options = {"scale": torch.full((1,), 2.0).to(x.device), "amax": torch.zeros(1).to(x.device)}
    elif scaling == "current":
        options = {"power_of_two_scales": True}
    q = ops.quantized_rms_norm(
        x, weight, 0.0, scaling=scaling, columnwise=True, backend=backend, **options
    )
    rowwise, columnwise = dequantized(scaling, *(each.cpu() for each in q[:4] if each is not None))
    return {"rowwise": rowwise, "columnwise": columnwise, "rstd": q.rstd}


def definition(x: Tensor, weight: Tensor) -> Results:
    rstd = x.square().mean(-1).rsqrt()
    y = x * rstd[:, None] * weight
    return {"rowwise": y, "columnwise": y, "rstd": rstd}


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

"""The unquantised forward and backward with TE's results, and their comparison with TE's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytriton_ops import rms_norm_backward, rms_norm_forward
from pytriton_ops.integrations.comparison import Pairs
from pytriton_ops.integrations.transformer_engine.conventions import (
    TE_DTYPES,
    Norm,
    as_matrix,
    with_shape,
)
from pytriton_ops.runtime.backends import Backend

_ROWS = 8
_EPS = 0.25  # large, so that a different use of it shows


def forward(x: Tensor, weight: Tensor, eps: float, norm: Norm) -> list[Any]:
    """y, the mean that only LayerNorm has, and rstd, which is flat whatever x's shape."""
    y, rstd = rms_norm_forward(as_matrix(x), weight, eps, **norm._asdict())
    return [with_shape(y, x.shape), None, rstd]


def backward(
    dy: Tensor,
    x: Tensor,
    add: Tensor | None,
    rstd: Tensor,
    weight: Tensor,
    sm_margin: int,
    zero_centered_gamma: bool,
    backend: Backend | None,
) -> list[Any]:
    dx, dweight = rms_norm_backward(
        as_matrix(dy),
        as_matrix(x),
        rstd,
        weight,
        add=None if add is None else as_matrix(add),
        zero_centered_gamma=zero_centered_gamma,
        sm_margin=sm_margin,
        backend=backend,
    )
    return [with_shape(dx, x.shape), dweight]


def sample_shape(like: Tensor, rows: int) -> tuple[int, ...]:
    """It has as many dimensions as the call's input, so that the results' shapes are checked."""
    leading = (rows,) if like.dim() <= 2 else (rows // 2, *[1] * (like.dim() - 3), 2)
    return (*leading, like.shape[-1])


def compare(
    name: str, stock: Callable[..., Any], like: Tensor, norm: Norm, generator: torch.Generator
) -> Pairs:
    """Of `like`, only the width, dtype, device and number of dimensions are used."""
    shape = sample_shape(like, _ROWS)
    drawn = [
        torch.randn(each, generator=generator, dtype=torch.float32).to(like.dtype)
        for each in (shape, shape, shape, shape[-1:])
    ]
    x, dy, add, weight = (each.to(like.device) for each in drawn)
    centered = norm.zero_centered_gamma
    if name == "rmsnorm_fwd":
        y, _, rstd = forward(x, weight, _EPS, norm)
        te_y, _, te_rstd = stock(x, weight, _EPS, None, None, TE_DTYPES[x.dtype], 0, centered)
        return {"y": (y, te_y), "rstd": (rstd, te_rstd)}

    rstd = (as_matrix(drawn[0]).float().square().mean(1) + _EPS).rsqrt().to(like.device)
    adds = name == "rmsnorm_bwd_add"
    dx, dweight = backward(dy, x, add if adds else None, rstd, weight, 0, centered, norm.backend)
    te_dx, te_dweight = stock(dy, x, *([add] if adds else []), rstd, weight, 0, centered)
    return {"dx": (dx, te_dx), "the weight's gradient": (dweight, te_dweight)}

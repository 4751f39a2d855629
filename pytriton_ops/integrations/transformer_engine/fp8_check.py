"""Compares our fused FP8 output with our norm followed by TE's quantiser, on the user's GPU.

A wrong layout would raise no error in a matrix product. It would only spoil the training.
"""

from typing import Any

import torch
from torch import Tensor

from pytriton_ops.integrations.comparison import Pairs
from pytriton_ops.integrations.transformer_engine import plain, recipes
from pytriton_ops.integrations.transformer_engine.conventions import Norm
from pytriton_ops.integrations.transformer_engine.recipes import Recipe

_ROWS = 160  # more than one block of 128, so that the scales have both an order and padding
_EPS = 1e-5
_DELAYED_SCALE = 11.0  # neither its own reciprocal nor a power of two
_FLAGS = ("_fp8_dtype", "_transpose_invalid", "_is_2D_scaled", "_with_gemm_swizzled_scales")


def compare(
    x: Tensor,
    weight: Tensor,
    quantizer: Any,
    columnwise: bool,
    recipe: Recipe,
    norm: Norm,
    generator: torch.Generator,
) -> Pairs:
    """Of x and the weight, only the width, dtypes, device and number of dimensions are used."""
    x, weight = _sample_like(x, weight, generator)
    for_us, for_te = (_isolated(quantizer, columnwise, recipe, x.device) for _ in range(2))
    ours = recipes.fused_forward(for_us, recipe, x, weight, _EPS, norm)[0]
    theirs = for_te.quantize_impl(plain.forward(x, weight, _EPS, norm)[0])

    pairs = {"the result's class": _exactly(type(ours), type(theirs))}
    for name in _FLAGS:
        pairs[name] = _exactly(getattr(ours, name, None), getattr(theirs, name, None))
    is_delayed = recipe.scaling == "delayed"  # it casts y before the rounding that TE's copy has
    for name, used in _used_parts(recipe, _ROWS, x.shape[-1]).items():
        mine, wanted = getattr(ours, name), getattr(theirs, name)
        pairs[f"the shape or dtype of {name}"] = _exactly(_description(mine), _description(wanted))
        if mine is not None and _description(mine) == _description(wanted):
            mine, wanted = (each.cpu()[used].flatten() for each in (mine, wanted))
            if is_delayed and mine.dtype == torch.uint8:
                mine = mine.where((_step_number(mine) - _step_number(wanted)).abs() > 1, wanted)
            pairs[name] = mine.view(torch.uint8), wanted.view(torch.uint8)  # bit for bit
    if is_delayed:
        pairs["amax"] = for_us.amax.cpu(), for_te.amax.cpu().to(norm.out_dtype)
    return pairs


def _exactly(ours: Any, theirs: Any) -> tuple[Tensor, Tensor]:
    """A pair that is equal if these two are, which are no tensors."""
    return torch.tensor(bool(ours == theirs)), torch.tensor(True)


def _sample_like(x: Tensor, weight: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Magnitudes vary widely, so that a scale in the wrong place is a different number."""
    width = x.shape[-1]

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    sample = normal(_ROWS, width) * (2 * normal(_ROWS, width)).exp2()
    sample[1] = 0  # as a padding token's
    sample = sample.view(plain.sample_shape(x, _ROWS))
    return sample.to(x.device, x.dtype), normal(width).to(weight.device, weight.dtype)


def _isolated(quantizer: Any, columnwise: bool, recipe: Recipe, device: torch.device) -> Any:
    """A copy that has an amax of its own, and starts no collective."""
    copy = quantizer.copy()
    copy.columnwise_usage = columnwise
    if hasattr(copy, "amax"):  # in some releases, current scaling writes to these too
        copy.scale = torch.full((1,), _DELAYED_SCALE, dtype=torch.float32, device=device)
        copy.amax = torch.zeros_like(copy.scale)
    if recipe.scaling == "current":
        copy.with_amax_reduction, copy.amax_reduction_group = False, None
    return copy


def _used_parts(recipe: Recipe, rows: int, width: int) -> dict[str, Any]:
    """Each field, and what a matrix product reads of it. TE leaves the rest uninitialised."""
    if recipe.scaling in recipes.PER_TENSOR:
        return dict.fromkeys(("_data", "_transpose", "_scale_inv"), ...)
    by_rows: Any
    by_columns: Any
    if recipe.scaling == "block":
        by_rows, by_columns = (..., slice(rows)), (..., slice(width))
    elif recipe.swizzled_scales:
        by_rows = by_columns = ...
    else:
        by_rows, by_columns = (slice(rows), slice(width // 32)), (slice(rows // 32), slice(width))
    return {
        "_rowwise_data": ...,
        "_rowwise_scale_inv": by_rows,
        "_columnwise_data": ...,
        "_columnwise_scale_inv": by_columns,
    }


def _description(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.is_contiguous())


def _step_number(data: Tensor) -> Tensor:
    """FP8 bytes as integers that are in the order of their values."""
    magnitude = (data & 0x7F).int()
    return torch.where(data >= 0x80, -magnitude, magnitude)

"""Compares our fused FP8 output with our norm followed by TE's quantiser, on the user's GPU.

A wrong layout would raise no error in a matrix product. It would only spoil the training.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pytriton_ops import rms_norm_forward
from pytriton_ops.integrations.transformer_engine import recipes
from pytriton_ops.integrations.transformer_engine.recipes import Norm, Recipe

_ROWS = 160  # more than one block of 128, so that the scales have both an order and padding
_EPS = 1e-5
_DELAYED_SCALE = 11.0  # neither its own reciprocal nor a power of two
_FLAGS = ("_fp8_dtype", "_transpose_invalid", "_is_2D_scaled", "_with_gemm_swizzled_scales")


def why_not_trusted(
    x: Tensor, weight: Tensor, quantizer: Any, recipe: Recipe, norm: Norm
) -> str | None:
    """None if the two agree. Of x and the weight, only the width, dtypes and device are used."""
    try:
        difference = next(_differences(*_sample_like(x, weight), quantizer, recipe, norm), None)
    except Exception as error:  # whatever went wrong, TE's own path is still there
        first_line = str(error).partition("\n")[0]
        return f"{recipe.scaling} scaling could not be checked: {first_line or repr(error)}"
    return difference and f"{recipe.scaling} scaling disagrees with TE's quantiser in {difference}"


def _sample_like(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Magnitudes vary widely, so that a scale in the wrong place is a different number."""
    generator, width = torch.Generator().manual_seed(0), x.shape[1]

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    sample = normal(_ROWS, width) * (2 * normal(_ROWS, width)).exp2()
    sample[1] = 0  # as a padding token's
    return sample.to(x.device, x.dtype), normal(width).to(weight.device, weight.dtype)


def _differences(
    x: Tensor, weight: Tensor, quantizer: Any, recipe: Recipe, norm: Norm
) -> Iterator[str]:
    for_us, for_te = (_isolated(quantizer, recipe, x.device) for _ in range(2))
    ours, _ = recipes.fused_forward(x, weight, _EPS, for_us, recipe, norm)
    theirs = for_te.quantize_impl(rms_norm_forward(x, weight, _EPS, **norm._asdict())[0])

    if type(ours) is not type(theirs):
        yield "the result's class"
    yield from (name for name in _FLAGS if getattr(ours, name, None) != getattr(theirs, name, None))
    is_delayed = recipe.scaling == "delayed"  # it casts y before the rounding that TE's copy has
    for name, used in _used_parts(recipe, *x.shape).items():
        mine, wanted = getattr(ours, name), getattr(theirs, name)
        if _description(mine) != _description(wanted):
            yield f"the shape or dtype of {name}"
        elif mine is not None:
            mine, wanted = mine.cpu()[used], wanted.cpu()[used]
            if is_delayed and mine.dtype == torch.uint8:
                agree = bool((_step_number(mine) - _step_number(wanted)).abs().max() <= 1)
            else:
                agree = torch.equal(mine, wanted)
            if not agree:
                yield name
    if is_delayed:
        rounding = torch.finfo(norm.out_dtype).eps
        if not torch.allclose(for_us.amax.cpu(), for_te.amax.cpu(), rtol=rounding, atol=0):
            yield "amax"


def _isolated(quantizer: Any, recipe: Recipe, device: torch.device) -> Any:
    """A copy that has an amax of its own, and starts no collective."""
    copy = quantizer.copy()
    if recipe.scaling == "delayed":
        copy.scale = torch.full((1,), _DELAYED_SCALE, dtype=torch.float32, device=device)
        copy.amax = torch.zeros_like(copy.scale)
    elif recipe.scaling == "current":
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

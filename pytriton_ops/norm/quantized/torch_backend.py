"""The quantised norm in torch operators: the norm, and then the recipe."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pytriton_ops.norm import torch_backend as norm_in_torch
from pytriton_ops.norm.quantized.problem import SPANS, QuantizedProblem
from pytriton_ops.runtime import groups
from pytriton_ops.runtime.floats import Float


def forward(
    problem: QuantizedProblem,
    scale: Tensor | None,
    amax: Tensor | None,
    amax_epsilon: Float,
    **of_norm: Any,
) -> tuple[Tensor | None, ...]:
    norm, recipe = problem.norm, problem.recipe
    y, rstd, summed = norm_in_torch.forward(norm, **of_norm)[:3]
    assert y is not None
    y = y.float().view(norm.rows, norm.hidden)
    measured = None
    if recipe.scaling in SPANS:
        copies = _in_blocks(problem, y, amax_epsilon)
    else:
        if scale is not None and amax is not None:
            amax.copy_(torch.maximum(amax, _amax_without_nan(y).view_as(amax)))
        else:
            measured = _amax_without_nan(y)
            if recipe.amax_group is not None:
                groups.all_reduce_max(measured, recipe.amax_group)
            scale = _scale_for(problem, measured, amax_epsilon)
        data = _cast(y * scale.view(1), recipe.fp8_dtype)
        copies = [data, scale.view(1).reciprocal(), data.T, None]
    stored = [
        None if like is None or copy is None else _own_copy(copy, like.shape)
        for copy, like in zip(copies, problem.results(), strict=False)
    ]
    return *stored, rstd, summed, measured


def _in_blocks(problem: QuantizedProblem, y: Tensor, amax_epsilon: Float) -> list[Tensor | None]:
    recipe = problem.recipe
    copies: list[Tensor | None] = [None] * 4
    if recipe.rowwise:
        copies[:2] = _lines_in_blocks(problem, y, amax_epsilon)
    if recipe.columnwise:
        data, scales = _lines_in_blocks(problem, y.T, amax_epsilon)
        if recipe.scaling == "mxfp8":  # this copy is not transposed
            data, scales = data.T, scales if recipe.swizzled_scales else scales.T
        copies[2:] = data, scales
    return copies


def _lines_in_blocks(
    problem: QuantizedProblem, lines: Tensor, amax_epsilon: Float
) -> tuple[Tensor, Tensor]:
    """Quantises each row of a matrix in blocks, and gives the scales a rowwise copy's layout."""
    recipe, (count, length) = problem.recipe, lines.shape
    span = SPANS[recipe.scaling]
    blocks = pad(lines, (0, -length % span)).unflatten(1, ((length + span - 1) // span, span))
    amax = blocks.abs().amax(2)
    if recipe.scaling == "block":
        scale = _scale_for(problem, amax, amax_epsilon)
        stored = pad(scale.reciprocal().T, (0, -count % 4))
    else:
        exponent, scale = _exponent_and_scale_for(amax, recipe.fp8_dtype)
        stored = pad(exponent, (0, -exponent.shape[1] % 4, 0, -count % 128))
        if recipe.swizzled_scales:
            tiles = stored.reshape(stored.shape[0] // 128, 4, 32, stored.shape[1] // 4, 4)
            stored = tiles.transpose(1, 3)
    return _cast((blocks * scale[..., None]).flatten(1)[:, :length], recipe.fp8_dtype), stored


def _amax_without_nan(y: Tensor) -> Tensor:
    sizes = y.abs().masked_fill(y.isnan(), 0).flatten()
    return sizes.amax(0, keepdim=True) if sizes.numel() else y.new_zeros(1)


def _scale_for(problem: QuantizedProblem, amax: Tensor, amax_epsilon: Float) -> Tensor:
    amax = amax.clamp(min=amax_epsilon)
    # A number over a tensor would be a multiplication by the reciprocal, which rounds twice.
    scale = torch.full_like(amax, torch.finfo(problem.recipe.fp8_dtype).max) / amax
    scale = scale.masked_fill(scale.isinf(), problem.largest_scale)
    if problem.power_of_two_scales:
        scale = scale / (2 * scale.frexp().mantissa)
    return scale.masked_fill((amax == 0) | ~amax.isfinite(), 1)


def _exponent_and_scale_for(amax: Tensor, fp8_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The biased exponent e of amax / largest, rounded up, and 2^(127 - e)."""
    half_of_smallest_normal = 0x400000  # 2^-127
    bits = (amax * (1 / torch.finfo(fp8_dtype).max)).view(torch.int32).masked_fill(amax.isnan(), 0)
    exponent = ((bits + 0x7FFFFF) >> 23).clamp(max=254)
    exponent = exponent.masked_fill(bits <= half_of_smallest_normal, 0)
    scale = ((254 - exponent) << 23).clamp(min=half_of_smallest_normal).view(torch.float32)
    return (
        exponent.masked_fill(amax.isnan(), 255).to(torch.uint8),
        scale.masked_fill(amax.isnan(), torch.nan),
    )


def _cast(values: Tensor, fp8_dtype: torch.dtype) -> Tensor:
    """As the GPU's instruction does, it saturates and has only one NaN."""
    largest = torch.finfo(fp8_dtype).max
    return values.clamp(-largest, largest).masked_fill(values.isnan(), torch.nan).to(fp8_dtype)


def _own_copy(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A contiguous result that shares no memory with another."""
    return tensor.reshape(shape).clone(memory_format=torch.contiguous_format)

"""Reads TE's quantisers, and returns `quantized_rms_norm`'s results as TE's tensors."""

import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from torch import Tensor
from transformer_engine.pytorch.constants import TE_DType_To_Torch
from transformer_engine.pytorch.utils import is_non_tn_fp8_gemm_supported

from pytriton_ops import QuantizedNorm, quantized_rms_norm
from pytriton_ops.runtime.backends import Backend

# By exact class, as in TE's binding: a subclass may mean anything.
_SCALINGS = {
    te.Float8Quantizer: "delayed",
    te.Float8CurrentScalingQuantizer: "current",
    te.Float8BlockQuantizer: "block",
    te.MXFP8Quantizer: "mxfp8",
}
PER_TENSOR = ("delayed", "current")


class Recipe(NamedTuple):
    """What a quantiser asks for, as keywords of `quantized_rms_norm`."""

    scaling: Any
    fp8_dtype: torch.dtype
    rowwise: bool
    columnwise: bool
    amax_epsilon: float = 0.0
    power_of_two_scales: bool | None = None
    swizzled_scales: bool = False


class Norm(NamedTuple):
    """The rest of a forward's settings, likewise."""

    zero_centered_gamma: bool
    out_dtype: torch.dtype
    backend: Backend | None


def why_unknown(quantizer: Any) -> str | None:
    """Why no kernel of ours writes this quantiser's format, or None if one does."""
    scaling = _SCALINGS.get(type(quantizer))
    if scaling is None:
        return f"there is no fused kernel for {type(quantizer).__name__}"
    if (scaling == "block" and quantizer.block_scaling_dim != 1) or (
        scaling == "mxfp8" and quantizer.with_2d_quantization
    ):
        return f"there is no fused kernel for {scaling} scaling in square blocks"
    return None


def recipe_of(quantizer: Any) -> Recipe:
    """TE changes a quantiser's fields between calls, so they are read each time."""
    scaling = _SCALINGS[type(quantizer)]
    rowwise, columnwise = bool(quantizer.rowwise_usage), bool(quantizer.columnwise_usage)
    if scaling in PER_TENSOR and is_non_tn_fp8_gemm_supported():
        rowwise, columnwise = True, False  # these GPUs multiply the one copy either way round
    copies = scaling, TE_DType_To_Torch[quantizer.dtype], rowwise, columnwise
    if scaling == "delayed":
        return Recipe(*copies)
    if scaling == "mxfp8":
        return Recipe(*copies, swizzled_scales=bool(quantizer.optimize_for_gemm))
    return Recipe(*copies, float(quantizer.amax_epsilon), bool(quantizer.force_pow_2_scales))


def te_quantizes_apart(quantizer: Any, x: Tensor) -> bool:
    """Whether TE's own forward is a plain norm followed by this quantiser."""
    kind = type(quantizer)
    if kind is te.MXFP8Quantizer:
        return not (is_set("NVTE_NORM_FWD_USE_CUDNN") and all(n % 128 == 0 for n in x.shape))
    if kind is te.NVFP4Quantizer:
        return quantizer.row_scaled_nvfp4 or (quantizer.with_rht and quantizer.with_post_rht_amax)
    return kind is te.Float8BlockQuantizer


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


def fused_forward(
    x: Tensor, weight: Tensor, eps: float, quantizer: Any, recipe: Recipe, norm: Norm
) -> tuple[Any, Tensor]:
    """The tensor that the quantiser would make of the norm's output, and rstd."""
    state = {}
    if recipe.scaling == "delayed":
        state = {"scale": quantizer.scale, "amax": quantizer.amax}
    elif recipe.scaling == "current" and quantizer.with_amax_reduction:
        group = quantizer.amax_reduction_group
        state = {"amax_group": dist.group.WORLD if group is None else group}
    result = quantized_rms_norm(x, weight, eps, **recipe._asdict(), **norm._asdict(), **state)
    return _as_te_tensor(result, quantizer, recipe, x, norm.out_dtype), result.rstd


def _as_te_tensor(
    result: QuantizedNorm, quantizer: Any, recipe: Recipe, x: Tensor, dtype: torch.dtype
) -> Any:
    rows, columns = (
        None if data is None else data.view(torch.uint8)
        for data in (result.data, result.columnwise_data)
    )
    fields: dict[str, Any]
    if recipe.scaling in PER_TENSOR:
        storage, tensor = te.Float8TensorStorage, te.Float8Tensor
        fields = {"data": rows, "data_transpose": columns, "fp8_scale_inv": result.scale_inv}
    else:
        fields = {
            "rowwise_data": rows,
            "rowwise_scale_inv": result.scale_inv,
            "columnwise_data": columns,
            "columnwise_scale_inv": result.columnwise_scale_inv,
        }
        if recipe.scaling == "block":
            storage, tensor = te.Float8BlockwiseQTensorStorage, te.Float8BlockwiseQTensor
            fields["is_2D_scaled"] = False
        else:
            storage, tensor = te.MXFP8TensorStorage, te.MXFP8Tensor
            fields["with_gemm_swizzled_scales"] = recipe.swizzled_scales
    fields |= {"fp8_dtype": quantizer.dtype, "quantizer": quantizer}
    if quantizer.internal:
        return storage(fake_dtype=dtype, **fields)
    return tensor(shape=x.shape, dtype=dtype, device=x.device, **fields)

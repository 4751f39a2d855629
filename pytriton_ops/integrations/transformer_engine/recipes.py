"""Reads TE's quantisers, and returns `quantized_rms_norm`'s results as TE's tensors."""

import inspect
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from torch import Tensor
from transformer_engine.pytorch.utils import is_non_tn_fp8_gemm_supported

from pytriton_ops import QuantizedNorm, quantized_rms_norm
from pytriton_ops.integrations.transformer_engine.conventions import (
    Norm,
    as_matrix,
    is_set,
    torch_dtype,
    with_shape,
)

_QUANTIZERS = {
    "Float8Quantizer": "delayed",
    "Float8CurrentScalingQuantizer": "current",
    "Float8BlockQuantizer": "block",
    "MXFP8Quantizer": "mxfp8",
    "NVFP4Quantizer": "nvfp4",
}
# By exact class, as in TE's binding: a subclass may mean anything.
_SCALINGS = {getattr(te, name, None): scaling for name, scaling in _QUANTIZERS.items()}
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


def recipe_of(quantizer: Any, columnwise: bool | None = None) -> Recipe | str:
    """Or why no kernel of ours writes its format. TE changes the fields between calls."""
    scaling = _SCALINGS.get(type(quantizer))
    if scaling in (None, "nvfp4"):
        return f"there is no fused kernel for {type(quantizer).__name__}"
    try:
        if getattr(quantizer, "with_2d_quantization", False) or (
            scaling == "block" and quantizer.block_scaling_dim != 1
        ):
            return f"there is no fused kernel for {scaling} scaling in square blocks"
        usage = bool(quantizer.rowwise_usage), bool(columnwise or quantizer.columnwise_usage)
        if scaling in PER_TENSOR and is_non_tn_fp8_gemm_supported():
            usage = True, False  # these GPUs multiply the one copy either way round
        copies = scaling, torch_dtype(quantizer.dtype), *usage
        if scaling == "delayed":
            return Recipe(*copies)
        if scaling == "mxfp8":
            return Recipe(*copies, swizzled_scales=bool(quantizer.optimize_for_gemm))
        if scaling == "current" and not hasattr(quantizer, "with_amax_reduction"):
            return "this release's quantiser does not say whether ranks share an amax"
        return Recipe(*copies, float(quantizer.amax_epsilon), bool(quantizer.force_pow_2_scales))
    except AttributeError as error:
        return f"this release's quantiser differs: {error}"


def te_quantizes_apart(quantizer: Any, x: Tensor) -> bool:
    """Whether TE's quantiser may follow a plain norm, as it does in TE's own forward."""
    scaling = _SCALINGS.get(type(quantizer))

    def has(flag: str) -> bool:
        return getattr(quantizer, flag, False)

    if scaling == "mxfp8":
        is_whole_tiles = x.shape[-1] % 128 == 0 and x.shape[:-1].numel() % 128 == 0
        return not (is_whole_tiles and is_set("NVTE_NORM_FWD_USE_CUDNN"))
    if scaling == "nvfp4":
        needs_no_amax = has("row_scaled_nvfp4") or has("disable_second_level_scale")
        return needs_no_amax or (has("with_rht") and has("with_post_rht_amax"))
    return scaling == "block"


def fused_forward(
    quantizer: Any, recipe: Recipe, x: Tensor, weight: Tensor, eps: float, norm: Norm
) -> list[Any]:
    """The tensor that the quantiser would make of the norm's output, no mean, and rstd."""
    state = {}
    if recipe.scaling == "delayed":
        state = {"scale": quantizer.scale, "amax": quantizer.amax}
    elif recipe.scaling == "current" and quantizer.with_amax_reduction:
        group = quantizer.amax_reduction_group
        state = {"amax_group": dist.group.WORLD if group is None else group}
    settings = recipe._asdict() | norm._asdict() | state
    result = quantized_rms_norm(as_matrix(x), weight, eps, **settings)
    return [_as_te_tensor(result, quantizer, recipe, x, norm.out_dtype), None, result.rstd]


def _as_te_tensor(
    result: QuantizedNorm, quantizer: Any, recipe: Recipe, x: Tensor, dtype: torch.dtype
) -> Any:
    # The scales are those of the flattened matrix. Only MXFP8's second copy is not transposed.
    by_columns = x.shape if recipe.scaling == "mxfp8" else (x.shape[-1], *x.shape[:-1])
    rows, columns = (
        None if data is None else with_shape(data.view(torch.uint8), shape)
        for data, shape in ((result.data, x.shape), (result.columnwise_data, by_columns))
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
    if not quantizer.internal:
        return tensor(shape=x.shape, dtype=dtype, device=x.device, **fields)
    return storage(fake_dtype=dtype, **fields) if _takes_dtype(storage) else storage(**fields)


@cache
def _takes_dtype(storage: Any) -> bool:
    return "fake_dtype" in inspect.signature(storage.__new__).parameters

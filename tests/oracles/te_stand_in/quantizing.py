"""The binding's functions for quantised tensors, in plain torch."""

import torch
import torch.distributed as dist

from tests.oracles import fp8_recipes
from tests.oracles.te_stand_in.allocating import create_empty

_BLOCK_FIELDS = ("_rowwise_data", "_rowwise_scale_inv", "_columnwise_data", "_columnwise_scale_inv")
_TENSOR_FIELDS = ("_data", "_scale_inv", "_transpose", "_scale_inv")


def torch_dtype(te_dtype):
    from transformer_engine.pytorch.constants import TE_DType_To_Torch

    return TE_DType_To_Torch[int(te_dtype)]


@torch.no_grad()
def quantize(tensor, quantizer, output=None, noop=None):
    if output is None:
        output = create_empty(quantizer, tensor.shape, tensor.dtype, tensor.device)
    elif noop is not None and noop.item():
        return output
    matrix = tensor.detach().reshape(-1, tensor.shape[-1])
    fields = _TENSOR_FIELDS if hasattr(output, "_data") else _BLOCK_FIELDS
    for name, value in zip(fields, _reference(matrix, quantizer, output), strict=True):
        if (held := getattr(output, name)) is not None:
            held.view(value.shape).copy_(value)
    if hasattr(output, "_data"):
        output._transpose_invalid = output._transpose is None
    return output


def sum_and_quantize(gradient, quantizer):
    """The bias's gradient comes first."""
    return [gradient.flatten(0, -2).sum(0), quantize(gradient, quantizer)]


def split_quantize(tensor, sections, quantizers, disable_bulk_allocation=False):
    return [quantize(*pair) for pair in zip(tensor.split(sections), quantizers, strict=True)]


def _reference(matrix, quantizer, output):
    kind, fp8_dtype = type(quantizer).__name__, torch_dtype(quantizer.dtype)
    if kind == "Float8Quantizer":
        quantizer.amax.copy_(quantizer.amax.maximum(fp8_recipes.amax_of(matrix)[0]))
        return fp8_recipes.delayed(matrix, quantizer.scale, fp8_dtype)
    if kind == "MXFP8Quantizer" and not getattr(quantizer, "with_2d_quantization", False):
        swizzled = output._with_gemm_swizzled_scales
        return fp8_recipes.mxfp8(matrix, fp8_dtype, swizzled_scales=swizzled)
    if kind not in ("Float8CurrentScalingQuantizer", "Float8BlockQuantizer"):
        raise NotImplementedError(f"the stand-in for TE's binding has no {quantizer}")

    options = {
        "amax_epsilon": quantizer.amax_epsilon,
        "power_of_two_scales": quantizer.force_pow_2_scales,
    }
    if kind == "Float8BlockQuantizer":
        recipe = fp8_recipes.block if quantizer.block_scaling_dim == 1 else _square_blocks
        return recipe(matrix, fp8_dtype, **options)
    amax = fp8_recipes.amax_of(matrix)
    if quantizer.with_amax_reduction:
        dist.all_reduce(amax, dist.ReduceOp.MAX, group=quantizer.amax_reduction_group)
    return fp8_recipes.current(matrix, fp8_dtype, amax=amax, **options)


def _square_blocks(matrix, fp8_dtype, **options):
    """For weights: each 128 x 128 block is scaled as a tensor of its own."""
    blocks = [
        [fp8_recipes.current(block, fp8_dtype, **options) for block in strip.split(128, 1)]
        for strip in matrix.cpu().split(128)
    ]
    data = torch.cat([torch.cat([block.data for block in strip], 1) for strip in blocks])
    scales = torch.stack([torch.cat([block.scale_inv for block in strip]) for strip in blocks])
    padded = [torch.nn.functional.pad(each, (0, -each.shape[1] % 4)) for each in (scales, scales.T)]
    return data, padded[0], data.T, padded[1]


def values_of(tensor, copy):
    """What the "rowwise" or the "columnwise" copy holds, in fp32 on the CPU, in the logical shape.

    A missing copy is an error, as it is in TE's matrix product.
    """
    if not hasattr(tensor, "_fp8_dtype"):
        return tensor.detach().cpu().float()
    by_rows = copy == "rowwise"
    if hasattr(tensor, "_data"):
        data, scales = tensor._data if by_rows else tensor._transpose, tensor._scale_inv
        assert by_rows or not tensor._transpose_invalid
    else:
        data, scales = getattr(tensor, f"_{copy}_data"), getattr(tensor, f"_{copy}_scale_inv")
    assert data is not None, f"{type(tensor).__name__} has no {copy} copy"
    data, scales = data.cpu().view(torch_dtype(tensor._fp8_dtype)).float(), scales.cpu()

    if hasattr(tensor, "_with_gemm_swizzled_scales"):
        return _mxfp8_values(data, scales, by_rows, tensor._with_gemm_swizzled_scales)
    matrix = data.flatten(0, -2) if by_rows else data.flatten(1)
    if hasattr(tensor, "_is_2D_scaled"):
        scales = scales.repeat_interleave(128, 0) if tensor._is_2D_scaled else scales.T
        scales = scales.repeat_interleave(128, 1)[: len(matrix), : matrix.shape[1]]
    values = (matrix * scales).view(data.shape)
    return values if by_rows else values.movedim(0, -1)


def _mxfp8_values(data, scales, by_rows, swizzled):
    lines = data.flatten(0, -2) if by_rows else data.flatten(0, -2).T
    if swizzled:
        shape = scales.shape if by_rows else scales.T.shape
        scales = scales.flatten()[fp8_recipes.swizzle_positions(*shape)]
    elif not by_rows:
        scales = scales.T
    exponents = scales[: len(lines), : lines.shape[1] // 32].repeat_interleave(32, 1)
    values = (lines * (exponents.double() - 127).exp2()).float()
    return (values if by_rows else values.T).reshape(data.shape)


def dequantize(tensor, otype):
    copy = "rowwise" if tensor.get_usages()["rowwise"] else "columnwise"
    return values_of(tensor, copy).to("cuda", torch_dtype(otype)).contiguous()


def transpose(data, dtype, *, out):
    transposed = data.movedim(-1, 0).contiguous()
    return transposed if out is None else out.copy_(transposed.view(out.shape))


def swap_first_dims(tensor, out=None):
    swapped = tensor.transpose(0, 1).contiguous()
    return swapped if out is None else out.copy_(swapped)

"""Empty quantised tensors. TE's own Python gives their shapes, in each release where it can."""

import math

import torch


def create_empty(quantizer, shape, dtype, device, pin_memory=False):
    if hasattr(quantizer, "create_metadata"):
        return _as_described(quantizer, tuple(shape), dtype, device)
    if "make_empty" in vars(type(quantizer)):
        tensor = quantizer.make_empty(shape, dtype=dtype, device=device)
    else:
        tensor = _as_in_the_binding(quantizer, tuple(shape), dtype, device)
    # The binding gives TE's modules a bare storage, which is the tensor's first base class.
    return type(tensor).__bases__[0](**tensor.get_metadata()) if quantizer.internal else tensor


def _as_described(quantizer, shape, dtype, device):
    import transformer_engine.pytorch as te

    describer = quantizer
    if type(quantizer) is te.Float8Quantizer:  # it has no description of its own
        describer = te.Float8CurrentScalingQuantizer(
            quantizer.dtype, device, **quantizer.get_usages()
        )
        describer.internal = quantizer.internal
    context = describer.create_metadata(shape, dtype=dtype)
    context["nontensor_kwargs"]["quantizer"] = quantizer
    inner = describer.alloc_tensors(shape, device=device)
    strides = torch.empty(shape, device="meta").stride()
    return context["cls"].__tensor_unflatten__(inner, context, shape, strides)


def _as_in_the_binding(quantizer, shape, dtype, device):
    """For 2.16 to 2.18, whose only allocation is `create_tensor` in quantizer.cpp."""
    import transformer_engine.pytorch as te

    def empty(is_used, shape, dtype=torch.uint8):
        return torch.empty(tuple(shape), dtype=dtype, device=device) if is_used else None

    by_rows, by_columns = quantizer.rowwise_usage, quantizer.columnwise_usage
    rows, width, transposed = math.prod(shape[:-1]), shape[-1], (shape[-1], *shape[:-1])
    common = {"shape": shape, "dtype": dtype, "fp8_dtype": quantizer.dtype, "quantizer": quantizer}
    if type(quantizer) is te.Float8BlockQuantizer:
        return te.Float8BlockwiseQTensor(
            rowwise_data=empty(by_rows, shape),
            rowwise_scale_inv=empty(by_rows, quantizer.get_scale_shape(shape, False), torch.float),
            columnwise_data=empty(by_columns, transposed),
            columnwise_scale_inv=empty(
                by_columns, quantizer.get_scale_shape(shape, True), torch.float
            ),
            is_2D_scaled=quantizer.block_scaling_dim == 2,
            **common,
        )
    if type(quantizer) is te.MXFP8Quantizer:
        rows, width = rows + -rows % 128, width + -width % 128
        return te.MXFP8Tensor(
            rowwise_data=empty(by_rows, shape),
            rowwise_scale_inv=empty(by_rows, (rows, width // 32)),
            columnwise_data=empty(by_columns, shape),
            columnwise_scale_inv=empty(by_columns, (rows // 32, width)),
            with_gemm_swizzled_scales=quantizer.optimize_for_gemm,
            **common,
        )
    return te.Float8Tensor(
        data=empty(by_rows, shape),
        data_transpose=empty(by_columns, transposed),
        fp8_scale_inv=empty(True, [1], torch.float),
        **common,
    )

"""For operators whose CPU kernel is missing, or does not give what the CUDA kernel gives.

Each takes the operator, then its arguments.
"""

from collections.abc import Callable
from typing import Any

import torch

from gpusim.twins.views import map_leaves

_HALVES = (torch.float16, torch.bfloat16)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in _HALVES else value


def _matrix_product(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """In fp32 and rounded once, like cuBLAS; most CPUs are also far slower in 16 bits."""
    operands = [value for value in args if isinstance(value, torch.Tensor)]
    dtype = operands[-1].dtype
    if dtype not in _HALVES or operands[-2].dtype != dtype:
        return operator(*args, **kwargs)
    if isinstance(args[-1], torch.dtype):
        dtype = args[-1]
    out = kwargs.pop("out", None)
    product = operator.overloadpacket(*map(_widened, operands), **kwargs)
    return product.to(dtype) if out is None else out.resize_(product.shape).copy_(product)


def _softmax(operator: Any, x: torch.Tensor, dim: int, half_to_float: bool, **out: Any) -> Any:
    return operator(x.float() if half_to_float else x, dim, False, **out)


def _softmax_backward(operator: Any, dy: Any, y: Any, dim: int, dtype: Any, **out: Any) -> Any:
    return operator(dy, y, dim, y.dtype, **out).to(dtype)


def _layer_norm(operator: Any, x: torch.Tensor, *args: Any) -> Any:
    """The statistics of a 16-bit input are fp32."""
    y, mean, rstd = operator(*map(_widened, (x, *args)))
    return y.to(x.dtype), mean, rstd


def _layer_norm_backward(operator: Any, dy: torch.Tensor, *args: Any) -> Any:
    gradients = operator(*map(_widened, (dy, *args)))
    return map_leaves(lambda value: value if value is None else value.to(dy.dtype), gradients)


def _histogram(operator: Any, x: torch.Tensor, *args: Any, **out: Any) -> Any:
    """Only the CUDA kernel takes integers, which routers count their experts with."""
    if x.is_floating_point() or out:
        return operator(x, *args, **out)
    return operator(x.double(), *args).to(x.dtype)


def _depthwise_convolution(
    _operator: Any, x: Any, weight: Any, _size: Any, bias: Any, *geometry: Any, **out: Any
) -> Any:
    """torch's choice on a GPU without cuDNN. It sums in fp32, and its result is contiguous."""
    wide = map(_widened, (x, weight, bias))
    y = torch.nn.functional.conv2d(*wide, *geometry, groups=x.shape[1])  # type: ignore[call-overload]
    y = y.to(x.dtype).contiguous()
    return out["out"].resize_(y.shape).copy_(y) if out else y


def _decomposed(operator: Any, *args: Any) -> Any:
    from torch._decomp import decomposition_table

    return decomposition_table[operator](*args)


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "mm": _matrix_product,
    "bmm": _matrix_product,
    "addmm": _matrix_product,
    "baddbmm": _matrix_product,
    "_softmax": _softmax,
    "_log_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _softmax_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "_conv_depthwise2d": _depthwise_convolution,
    "histc": _histogram,
    "_fused_rms_norm_backward": _decomposed,
}

"""The one activation that the tests give `LayerNormMLP`."""

import torch
from torch.nn.functional import silu

from tests.oracles.te_stand_in.quantizing import quantize


def swiglu(x, quantizer):
    return _as_result(_swiglu(x.detach().float()), x.dtype, quantizer)


def dswiglu(dy, x, quantizer):
    with torch.enable_grad():
        leaf = x.detach().cpu().float().requires_grad_()
        y = _swiglu(leaf)
        (dx,) = torch.autograd.grad(y, leaf, dy.cpu().float().view(y.shape))
    return _as_result(dx.cuda(), x.dtype, quantizer)


def _swiglu(x):
    gate, value = x.chunk(2, -1)
    return silu(gate) * value


def _as_result(values, dtype, quantizer):
    return values.to(dtype) if quantizer is None else quantize(values.to(dtype), quantizer)

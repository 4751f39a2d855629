"""Transformer Engine's four FP8 recipes in plain torch, written from their definitions.

They share no code or method with the product: a cast searches the table of all FP8 values,
exponents come from `frexp`, and the swizzle is its index formula. Each takes y as [M, H] on any
device, works on the CPU, and returns both copies on y's device, with the data as uint8 as in TE.
"""

from typing import NamedTuple

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Quantized(NamedTuple):
    data: torch.Tensor
    scale_inv: torch.Tensor
    columnwise_data: torch.Tensor
    columnwise_scale_inv: torch.Tensor


def cast(values, fp8_dtype):
    """The nearest finite FP8 value's byte, and the even byte in a tie. NaN is 0x7F."""
    table = torch.arange(128, dtype=torch.uint8).view(fp8_dtype).double()
    table = table[table.isfinite()]
    midpoints = (table[1:] + table[:-1]) / 2
    sizes = values.double().abs().contiguous()
    down, up = (torch.bucketize(sizes, midpoints, right=right) for right in (False, True))
    byte = torch.where(down % 2 == 0, down, up) + 128 * values.signbit()
    return torch.where(values.isnan(), 0x7F, byte).to(torch.uint8)


def amax_of(y):
    """The largest magnitude, as fp32 [1]. As in TE's norm kernel, NaN does not enter it."""
    sizes = _on_cpu(y).abs().flatten()
    return torch.cat([sizes[~sizes.isnan()], torch.zeros(1)]).max().view(1).to(y.device)


def delayed(y, scale, fp8_dtype=E4M3):
    """The caller raises its own amax to `amax_of(y)`."""
    scale = _on_cpu(scale).view(1)
    data = cast(_on_cpu(y) * scale, fp8_dtype)
    return _beside(y, data, 1 / scale, data.T, 1 / scale)


def current(y, fp8_dtype=E4M3, *, amax=None, amax_epsilon=0.0, power_of_two_scales=False):
    """`amax` is that of a whole group of ranks, if y is only a part."""
    amax = _on_cpu(amax_of(y) if amax is None else amax)
    scale = _scale(amax, fp8_dtype, amax_epsilon, power_of_two_scales, torch.float32)
    return delayed(y, scale, fp8_dtype)


def block(y, fp8_dtype=E4M3, *, amax_epsilon=0.0, power_of_two_scales=True):
    def along_rows(matrix):
        rows, length = matrix.shape
        data = torch.empty(rows, length, dtype=torch.uint8)
        scale_inv = torch.zeros(_up(length, 128) // 128, _up(rows, 4))
        for index, start in enumerate(range(0, length, 128)):
            values = matrix[:, start : start + 128]
            amax = values.abs().amax(1)
            scale = _scale(amax, fp8_dtype, amax_epsilon, power_of_two_scales, y.dtype)
            data[:, start : start + 128] = cast(values * scale[:, None], fp8_dtype)
            scale_inv[index, :rows] = 1 / scale
        return data, scale_inv

    return _beside(y, *along_rows(_on_cpu(y)), *along_rows(_on_cpu(y).T))


def mxfp8(y, fp8_dtype=E4M3, *, swizzled_scales=False):
    def along_rows(matrix):
        rows, length = matrix.shape
        values = matrix.reshape(rows, length // 32, 32)
        ratio = values.abs().amax(2) * torch.tensor(1 / torch.finfo(fp8_dtype).max)
        fraction, exponent = ratio.double().frexp()  # the fraction is in [0.5, 1)
        byte = (exponent - (fraction == 0.5).int() + 127).clamp(0, 254)
        byte[ratio == 0], byte[ratio.isinf()], byte[ratio.isnan()] = 0, 254, 255
        scale = torch.where(byte == 255, torch.nan, 2 ** (127 - byte.double())).float()
        padded = torch.zeros(_up(rows, 128), _up(length // 32, 4), dtype=torch.uint8)
        padded[:rows, : length // 32] = byte
        return cast(values * scale[..., None], fp8_dtype).view(rows, length), padded

    data, scales = along_rows(_on_cpu(y))
    transposed, of_columns = along_rows(_on_cpu(y).T)
    if swizzled_scales:
        of_columns = swizzled(of_columns).view(of_columns.T.shape)
        return _beside(y, data, swizzled(scales), transposed.T, of_columns)
    return _beside(y, data, scales, transposed.T, of_columns.T)


def swizzle_positions(lines, blocks):
    """Where the scale of each [line, block] lies among swizzled ones. Both sizes are padded."""
    i, j = torch.arange(lines)[:, None], torch.arange(blocks)
    return (i // 128 * (blocks // 4) + j // 4) * 512 + i % 32 * 16 + i % 128 // 32 * 4 + j % 4


def swizzled(scales):
    result = torch.empty(scales.numel(), dtype=scales.dtype)
    result[swizzle_positions(*scales.shape)] = scales
    return result.view(scales.shape)


def _scale(amax, fp8_dtype, amax_epsilon, power_of_two, overflow_dtype):
    amax = torch.where(amax < amax_epsilon, amax_epsilon, amax)
    # float64 is wide enough that rounding its quotient again gives the nearest float32.
    scale = (torch.tensor(torch.finfo(fp8_dtype).max).double() / amax.double()).float()
    scale = torch.where(scale.isinf(), torch.finfo(overflow_dtype).max, scale)
    if power_of_two:
        scale = (2 ** (scale.double().frexp().exponent - 1).double()).float()
    return torch.where((amax == 0) | amax.isinf() | amax.isnan(), 1.0, scale)


def _up(size, multiple):
    return -(-size // multiple) * multiple


def _on_cpu(tensor):
    return tensor.detach().cpu().float()


def _beside(y, *tensors):
    dense = (each.clone(memory_format=torch.contiguous_format) for each in tensors)
    return Quantized(*(each.to(y.device) for each in dense))

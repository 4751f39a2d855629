"""The module that stands in for `transformer_engine_torch`."""

import re
from collections import Counter
from enum import IntEnum
from types import ModuleType

import torch

from peers import te_library
from tests.oracles.te_stand_in import activations, allocating, quantizing
from tests.oracles.te_stand_in.matrix_product import generic_gemm, grouped_gemm

NORM_CALLS = Counter()  # those that reached TE's kernels
QUANTIZED_NORMS = Counter()  # the forwards among them that had a quantiser, by its class

# TE compares these with its own lists, or stores their numbers.
_EXACT_ENUMS = {
    "DType": {
        "kByte": 0,
        "kInt32": 2,
        "kFloat32": 4,
        "kFloat16": 5,
        "kBFloat16": 6,
        "kFloat8E4M3": 7,
        "kFloat8E5M2": 8,
        "kFloat8E8M0": 9,
        "kFloat4E2M1": 10,
        "kFloat8UE5M3": 11,
    },
    "NVTE_Fused_Attn_Backend": {
        "NVTE_No_Backend": -1,
        "NVTE_F16_max512_seqlen": 0,
        "NVTE_F16_arbitrary_seqlen": 1,
        "NVTE_FP8": 2,
    },
    "FP8FwdTensors": {
        f"GEMM{gemm + 1}_{role}": 3 * gemm + index
        for gemm in range(3)
        for index, role in enumerate(("INPUT", "WEIGHT", "OUTPUT"))
    },
    "FP8BwdTensors": {
        f"GRAD_{role}{gemm + 1}": 2 * gemm + index
        for gemm in range(3)
        for index, role in enumerate(("OUTPUT", "INPUT"))
    },
}


def module(package):
    """Any function that is not written here can be imported, and raises when it is called."""
    binding = ModuleType("transformer_engine_torch")
    vars(binding).update(
        _enums_of(package),
        rmsnorm_fwd=_forward,
        rmsnorm_bwd=lambda dy, x, *rest: _backward("rmsnorm_bwd", dy, x, None, *rest),
        rmsnorm_bwd_add=lambda *arguments: _backward("rmsnorm_bwd_add", *arguments),
        swiglu=activations.swiglu,
        dswiglu=activations.dswiglu,
        generic_gemm=generic_gemm,
        te_general_grouped_gemm=grouped_gemm,
        quantize=quantizing.quantize,
        bgrad_quantize=quantizing.sum_and_quantize,
        split_quantize=quantizing.split_quantize,
        fused_multi_row_padding=_resize_groups,
        fused_multi_row_unpadding=_resize_groups,
        get_num_cublas_streams=lambda: 1,
        dequantize=quantizing.dequantize,
        create_empty_quantized_tensor=allocating.create_empty,
        fp8_transpose=quantizing.transpose,
        swap_first_dims=quantizing.swap_first_dims,
        get_cudnn_version=lambda: 92400,
        get_cublasLt_version=lambda: 130101,
    )
    binding.__getattr__ = lambda name: vars(binding).setdefault(name, _placeholder(name))
    # TE copies the binding with `import *`, and then looks for these in the copy.
    written = [name for name in vars(binding) if not name.startswith("_")]
    binding.__all__ = [*written, "layernorm_fwd", "layernorm_bwd"]
    return binding


def _enums_of(package):
    """Members come and go. A release's Python names all of its binding's, and asserts so."""
    source = "".join(
        (package / file).read_text() for file in ("constants.py", "cpp_extensions/fused_attn.py")
    )
    named = {*re.findall(r"\w+", source), "kFloat4E2M1"}
    return {
        name: IntEnum(
            name, {key: n for key, n in members.items() if key in named or name.startswith("FP8")}
        )
        for name, members in _EXACT_ENUMS.items()
    }


class _AnyMembers(type):
    """A class or an enum that TE only names."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, len(vars(cls)))  # a number that no other member has
        return vars(cls)[name]


def _placeholder(name):
    if name.startswith("_"):
        raise AttributeError(name)
    if name[0].isupper():
        return _AnyMembers(name, (), {})

    def missing(*_, **__):
        raise NotImplementedError(f"the stand-in for TE's binding has no {name}")

    return missing


def _forward(x, weight, eps, ln_out, quantizer, otype, sm_margin, zero_centered_gamma):
    NORM_CALLS["rmsnorm_fwd"] += 1
    dtype = quantizing.torch_dtype(otype)
    x, weight = x.detach(), weight.detach()
    if type(quantizer).__name__ == "Float8Quantizer":  # TE's kernel casts its fp32 result
        x, weight, out_dtype = x.float(), weight.float(), torch.float32
    else:
        out_dtype = dtype
    y, rstd = te_library.rmsnorm_forward(
        x,
        weight,
        eps,
        zero_centered_gamma=zero_centered_gamma,
        out_dtype=out_dtype,
        sm_margin=sm_margin,
    )
    if quantizer is not None:
        QUANTIZED_NORMS[type(quantizer).__name__] += 1
        out = allocating.create_empty(quantizer, y.shape, dtype, y.device)
        return [quantizing.quantize(y, quantizer, out), None, rstd]
    return [y if ln_out is None else ln_out.copy_(y), None, rstd]


def _backward(name, dy, x, add, rstd, weight, sm_margin, zero_centered_gamma):
    NORM_CALLS[name] += 1
    options = {"add": add, "zero_centered_gamma": zero_centered_gamma, "sm_margin": sm_margin}
    return list(te_library.rmsnorm_backward(dy.reshape(x.shape), x, rstd, weight, **options))


def _resize_groups(source, destination, rows, new_rows):
    """Pads each expert's rows with zeros, or cuts the padding off."""
    for old, new in zip(source.split(rows), destination.split(new_rows), strict=True):
        new.zero_()[: len(old)] = old[: len(new)]

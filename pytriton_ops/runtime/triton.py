"""Compiles the kernels in `kernels/triton` ahead of their launch.

Triton's own launch path specialises on the values of integers and spends tens of microseconds on
each call. Here the signature is explicit, and the cubin is launched like any other.
"""

import importlib
import re
from collections import namedtuple
from typing import Any

import torch

from pytriton_ops.runtime.architectures import PORTABLE_PTX_ARCH, triton_target
from pytriton_ops.runtime.kernel import Binary, Declared, Variant

_TYPE_NAMES = {
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "u1",
}


def compile_variant(variant: Variant, arch: int) -> Binary:
    """A kernel is the `triton.jit` function that is named like its module."""
    path = variant.path.replace("/", ".")
    function = getattr(importlib.import_module(f"pytriton_ops.kernels.triton.{path}"), variant.name)
    names = [parameter.name for parameter in function.params if not parameter.is_constexpr]
    variant.check_argument_names(names)
    target = triton_target(arch)
    if target is None:
        raise ValueError(f"arch is {arch}; expected one that Triton is known to compile for")
    compiled = triton_compile(function, variant, target)
    metadata = compiled.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        raise RuntimeError(
            f"Triton wants scratch memory for {metadata.name}, which is not supported; "
            "turn off Triton's instrumentation"
        )

    # An argument that is None is no parameter, and each member of a tuple is one.
    arguments = dict(variant.arguments)
    parameters: list[tuple[str, int | None] | None] = []
    for name in names:
        given = arguments[name]
        members = [None] if isinstance(given, Declared) else range(len(given or ()))
        parameters += [(name, member) for member in members]
    # Triton appends scratch pointers of its own, and their number depends on its version.
    entry = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    parameters += [None] * (len(re.findall(r"\.param\b", entry)) - len(parameters))
    threads = 32 * metadata.num_warps
    image = compiled.asm["cubin"]
    if arch > target == PORTABLE_PTX_ARCH:
        image = re.sub(r"(\.target sm_\d+)a", r"\1", compiled.asm["ptx"]).encode()
    return Binary(metadata.name, image, threads, metadata.shared, tuple(parameters))


def triton_compile(function: Any, variant: Variant, arch: int) -> Any:
    """Triton's own record of the compiled kernel, with every intermediate form."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    arguments = dict(variant.arguments)
    types: dict[str, Any] = dict.fromkeys(function.arg_names, "constexpr")
    constants: dict[str, Any] = {}
    by_path: dict[tuple[int, ...], Declared] = {}
    for position, name in enumerate(function.arg_names):
        if name not in arguments:
            constants[name] = _constant(name, variant)
        elif (given := arguments[name]) is None:
            constants[name] = None
        elif isinstance(given, Declared):
            types[name] = _type_name(given)
            by_path[position,] = given
        else:
            types[name] = tuple(map(_type_name, given))
            by_path.update({(position, i): member for i, member in enumerate(given)})
    hints = {
        path: [["tt.divisibility", given.multiple_of]]
        for path, given in by_path.items()
        if given.multiple_of > 1
    }
    # As in CUDA, multiply-adds are written out, so that every variant rounds alike.
    options = {
        "num_warps": variant.threads // 32,
        "maxnreg": variant.max_registers,
        "enable_fp_fusion": False,
    }
    source = ASTSource(function, types, constants, hints)
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)


def _constant(name: str, variant: Variant) -> Any:
    """Triton reads dtypes off the pointers, so those are no constants here."""
    constants = {key: value for key, value in variant.constants if isinstance(value, int)}
    if name != "config":
        return constants[name.lower()]
    import triton.language as tl

    return namedtuple("Config", constants)(*map(tl.constexpr, constants.values()))


def _type_name(given: Declared) -> str:
    return "*" * given.is_pointer + _TYPE_NAMES[given.dtype]

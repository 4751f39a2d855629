"""Compiles the kernels in `kernels/cuda` with the NVRTC that torch ships.

A kernel is the `extern "C"` function that is named like its file. The file includes "config.cuh",
which defines the constants that it uses: numbers and booleans as `constexpr`, dtypes as aliases.
"""

import ctypes
import importlib.util
import re
from functools import cache
from importlib import resources
from pathlib import Path

import torch

from pytriton_ops import _C
from pytriton_ops.runtime import disk_cache
from pytriton_ops.runtime.architectures import nearest_known
from pytriton_ops.runtime.kernel import Binary, Constant, Declaration, Declared, Variant

TYPE_NAMES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int64: "i64",
    torch.int32: "int",
    torch.int16: "short",
    torch.int8: "signed char",
    torch.uint8: "u8",
    torch.bool: "bool",
}

# Multiply-adds are written out in the source, so that every variant of a kernel rounds alike.
# Profilers read the line information.
_OPTIONS = ("--std=c++17", "--fmad=false", "-lineinfo")
_CONFIG_HEADER = "config.cuh"


def compile_variant(variant: Variant, arch: int) -> Binary:
    main_file, files = f"{variant.path}.cu", {_CONFIG_HEADER: ""}
    for path in (main_file, "common/types.cuh"):
        _add_with_includes(path, files)
    parameters = _parameters(variant.name, files[main_file])
    variant.check_argument_names(parameters)
    files[_CONFIG_HEADER] = _config_header(variant, "".join(files.values()))
    for name, declaration in sorted(variant.arguments):
        condition = _fits(parameters[name], declaration)
        files[main_file] += f'static_assert({condition}, "the argument {name} does not fit");\n'

    target = nearest_known(arch, nvrtc().architectures())
    options = (*_OPTIONS, f"--gpu-architecture=sm_{target}")
    key = repr((files, options, nvrtc().version()))
    cubin = disk_cache.read_or_build(
        variant.name, key, lambda: nvrtc().compile(main_file, files, options)
    )
    order = tuple((name, None) for name in parameters)
    return Binary(variant.name, cubin, variant.threads, variant.shared_bytes, order)


@cache
def nvrtc() -> _C.Nvrtc:
    if torch.version.cuda is None:
        raise RuntimeError(f"torch {torch.__version__} was built without CUDA")
    soname = f"libnvrtc.so.{torch.version.cuda.split('.')[0]}"
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        for library in sorted(Path(folder).glob(f"*/lib/{soname}")):
            # NVRTC opens its builtins by name, and their folder is on no search path.
            for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return _C.Nvrtc(str(library))
    return _C.Nvrtc(soname)


def _parameters(kernel: str, source: str) -> dict[str, str]:
    """Each parameter's name and type, in order."""
    listed = re.sub(r"//.*", "", source).partition(f" {kernel}(")[2].partition(")")[0]
    each = (re.sub(r"\b(const|__restrict__)\b", "", part).split() for part in listed.split(","))
    return {name: "".join(kind) for *kind, name in each}


def _fits(kind: str, declaration: Declaration) -> str:
    """The condition, in C++, under which a parameter of this type can take such an argument."""
    if declaration is None:
        return str(kind.endswith("*")).lower()
    if not isinstance(declaration, Declared):
        return f"sizeof({kind}) == {8 * len(declaration)}"
    if kind.startswith("Number<"):  # whose constant only a `Number` defines
        return "true"
    if declaration.is_pointer != kind.endswith("*"):
        return "false"
    if declaration.dtype.is_floating_point:
        return f"kSameType<{kind.rstrip('*')}, {TYPE_NAMES[declaration.dtype]}>"
    return f"sizeof({kind.rstrip('*')}) == {declaration.dtype.itemsize}"  # of either sign


def _config_header(variant: Variant, source: str) -> str:
    """Constants that the kernel does not use are left out, so that they cost no compilation."""
    words = set(re.findall(r"\w+", source))
    definitions = (_definition(name, value) for name, value in variant.constants)
    lines = sorted(line for name, line in definitions if name in words)
    return "\n".join(["#pragma once", '#include "common/types.cuh"', *lines, ""])


def _definition(name: str, value: Constant) -> tuple[str, str]:
    name = name.title().replace("_", "")
    if isinstance(value, torch.dtype):
        return name, f"using {name} = {TYPE_NAMES[value]};"
    return f"k{name}", f"constexpr {type(value).__name__} k{name} = {str(value).lower()};"


def _add_with_includes(path: str, files: dict[str, str]) -> None:
    """Includes are spelled from the top of `kernels/cuda`."""
    if path not in files:
        files[path] = resources.files("pytriton_ops.kernels.cuda").joinpath(path).read_text("utf-8")
        for included in re.findall(r'^#include "(.+)"', files[path], re.MULTILINE):
            _add_with_includes(included, files)

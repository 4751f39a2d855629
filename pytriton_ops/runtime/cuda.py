"""Compiles the kernels in `kernels/cuda` with the NVRTC that torch ships."""

import ctypes
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path, PurePosixPath

import torch

from pytriton_ops import _C
from pytriton_ops.runtime import disk_cache
from pytriton_ops.runtime.launch import Argument, Binary

Constant = bool | int | torch.dtype | str

TYPE_NAMES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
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


@dataclass(frozen=True)
class CudaKernel:
    """The `extern "C"` kernel that is named like its file, such as "norm/rms_norm_forward.cu".

    The file includes "config.cuh", which defines `kThreads` and the constants: numbers and
    booleans as `constexpr`, dtypes and strings as type aliases.
    """

    path: str
    threads: int
    constants: tuple[tuple[str, Constant], ...]
    shared_bytes: int = 0

    def compile(self, arch: int) -> Binary:
        files = {_CONFIG_HEADER: self._config_header()}
        for path in (self.path, "common/types.cuh"):
            _add_with_includes(path, files)
        options = (*_OPTIONS, f"--gpu-architecture=sm_{arch}")
        name = PurePosixPath(self.path).stem
        key = repr((files, options, nvrtc().version()))
        cubin = disk_cache.read_or_build(
            name, key, lambda: nvrtc().compile(self.path, files, options)
        )
        return Binary(name, cubin, self.threads, self.shared_bytes)

    def parameters(self, arguments: Sequence[Argument]) -> Sequence[Argument]:
        return arguments

    def _config_header(self) -> str:
        constants = (("kThreads", self.threads), *self.constants)
        lines = [_definition(name, value) for name, value in constants]
        return "\n".join(["#pragma once", '#include "common/types.cuh"', *lines, ""])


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


def _definition(name: str, value: Constant) -> str:
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};"
    if isinstance(value, int):
        return f"constexpr int {name} = {value};"
    return f"using {name} = {value if isinstance(value, str) else TYPE_NAMES[value]};"


def _add_with_includes(path: str, files: dict[str, str]) -> None:
    """Includes are spelled from the top of `kernels/cuda`."""
    if path not in files:
        files[path] = resources.files("pytriton_ops.kernels.cuda").joinpath(path).read_text("utf-8")
        for included in re.findall(r'^#include "(.+)"', files[path], re.MULTILINE):
            _add_with_includes(included, files)

"""Decides which backend runs a call."""

import importlib
import os
import warnings
from functools import cache
from typing import Annotated

import torch

from pytriton_ops.runtime import torch_private
from pytriton_ops.runtime.architectures import nearest_known, triton_target
from pytriton_ops.runtime.checks import check_choice
from pytriton_ops.runtime.cuda import nvrtc
from pytriton_ops.runtime.device import describe_device

BACKENDS = ("cuda", "triton", "torch")  # the best comes first
Backend = Annotated[str, BACKENDS]  # any string to a type checker, since it often comes from a flag
BACKEND_VARIABLE = "PYTRITON_OPS_BACKEND"

_OLDEST_ARCH = 80  # for bf16 conversions and cp.async


class Refusal(RuntimeError, ValueError):
    """A backend that was asked for by name cannot run a call."""


def check_backend_name(name: str | None, source: str = "backend") -> None:
    check_choice(source, name, (*BACKENDS, None))


def choose_backend(
    requested: str | None, device: torch.device, unsupported: str | None = None
) -> str:
    """The backend that was asked for, else the best that can run.

    `unsupported` says why no kernel can run this call.
    """
    source = "backend"
    if requested is None:
        requested, source = os.environ.get(BACKEND_VARIABLE) or None, BACKEND_VARIABLE
    check_backend_name(requested, source)

    if requested is not None:
        if reason := why_not(requested, device, unsupported):
            raise Refusal(f"{source} is {requested!r}, which cannot run this call: {reason}")
        return requested
    # Off the GPU, torch operators are the first choice and no fallback.
    return _best_on_gpu(device, unsupported) if device.type == "cuda" else "torch"


@torch_private.run_while_tracing
def fall_back(requested: str | None, device: torch.device, unsupported: str) -> None:
    """Warns once that torch operators will run, or raises if kernels were asked for by name."""
    choose_backend(requested, device, unsupported)


@cache
def why_not(backend: str, device: torch.device, unsupported: str | None = None) -> str | None:
    """Why a backend cannot run, or None if it can."""
    if backend == "torch":
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}, and its kernels need a CUDA device"
    if unsupported:
        return unsupported
    try:
        arch = describe_device(device.index).arch
        if arch < _OLDEST_ARCH:
            return f"{device} is sm_{arch}, and its kernels need sm_{_OLDEST_ARCH} or later"
        if backend == "triton":
            importlib.import_module("triton")
            if triton_target(arch) is None:
                return f"{device} is sm_{arch}, which Triton is not known to compile for"
        elif nearest_known(arch, nvrtc().architectures()) is None:
            return "NVRTC {}.{} cannot compile for sm_{}".format(*nvrtc().version(), arch)
    except (ImportError, OSError, RuntimeError) as error:
        return str(error)
    return None


@cache  # so that each fallback warns once
def _best_on_gpu(device: torch.device, unsupported: str | None) -> str:
    best = next(name for name in BACKENDS if why_not(name, device, unsupported) is None)
    if passed_over := BACKENDS[: BACKENDS.index(best)]:
        reasons = "; ".join(
            f"{name!r} cannot run: {why_not(name, device, unsupported)}" for name in passed_over
        )
        warnings.warn(f"pytriton_ops uses its {best!r} backend. {reasons}", stacklevel=2)
    return best

"""The versions and the device, as a bug report needs them."""

import importlib
import os
import platform
from collections.abc import Callable

import torch

import pytriton_ops
from pytriton_ops import _C
from pytriton_ops.runtime.backends import BACKEND_VARIABLE
from pytriton_ops.runtime.cuda import nvrtc
from pytriton_ops.runtime.disk_cache import cache_folder


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def describe(device: torch.device) -> dict[str, str]:
    return {
        "pytriton_ops": pytriton_ops.__version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        # Its distribution has another name in NVIDIA's containers, so the module is asked.
        "Triton": _or_why_not(lambda: importlib.import_module("triton").__version__),
        "NVRTC": _or_why_not(lambda: "{}.{}".format(*nvrtc().version())),
        "CUDA driver": _or_why_not(_driver_version),
        "kernel cache": str(cache_folder()),
        BACKEND_VARIABLE: os.environ.get(BACKEND_VARIABLE) or "not set",
        "device": f"{device} ({_describe_gpu(device)})",
    }


def _describe_gpu(device: torch.device) -> str:
    if device.type != "cuda":
        return "torch sees no GPU"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs"


def _driver_version() -> str:
    version = _C.driver_version()
    return f"{version // 1000}.{version % 1000 // 10}"


def _or_why_not(look_up: Callable[[], str]) -> str:
    try:
        return look_up()
    except (ImportError, OSError, RuntimeError) as error:
        return f"unavailable: {error}"

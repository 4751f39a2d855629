"""Reads the module's arguments as Transformer Engine does, old names included."""

import operator
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from pytriton_ops.runtime.checks import check_dtype, check_integer

_MARGIN_VARIABLES = {
    "forward": "NVTE_FWD_LAYERNORM_SM_MARGIN",
    "backward": "NVTE_BWD_LAYERNORM_SM_MARGIN",
    "inference": "NVTE_INF_LAYERNORM_SM_MARGIN",
}


def read_shape(normalized_shape: Any, hidden_size: Any) -> tuple[int, ...]:
    if (normalized_shape is None) == (hidden_size is None):
        raise RuntimeError(
            f"normalized_shape is {normalized_shape} and hidden_size, its old name, is "
            f"{hidden_size}; expected exactly one of them"
        )
    if normalized_shape is None:
        warn_deprecated("hidden_size", "normalized_shape", stacklevel=4)
        normalized_shape = hidden_size
    sizes = normalized_shape if isinstance(normalized_shape, Iterable) else [normalized_shape]
    try:
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(
            f"normalized_shape is {normalized_shape!r}; expected an int or several"
        ) from None
    if not shape or min(shape) < 1:
        raise ValueError(f"normalized_shape is {shape}; expected one or more positive sizes")
    return shape


def read_dtype(dtype: torch.dtype | None, params_dtype: torch.dtype | None) -> torch.dtype:
    if dtype is not None and params_dtype is not None:
        raise RuntimeError(
            f"dtype is {dtype} and params_dtype, its old name, is {params_dtype}; expected only one"
        )
    dtype = dtype or params_dtype or torch.get_default_dtype()
    check_dtype("dtype is", dtype)
    return dtype


def read_sm_margins(sm_margin: int | Mapping[str, int]) -> dict[str, int]:
    """A dict's entries override the environment, which overrides an int."""
    given, default = (sm_margin, 0) if isinstance(sm_margin, Mapping) else ({}, sm_margin)
    if not given.keys() <= _MARGIN_VARIABLES.keys():
        raise ValueError(
            f"sm_margin has keys {list(given)}; expected some of {list(_MARGIN_VARIABLES)}"
        )
    margins = {}
    for stage, variable in _MARGIN_VARIABLES.items():
        if stage in given:
            margins[stage] = checked_margin(f"sm_margin[{stage!r}]", given[stage])
        elif text := os.environ.get(variable, "").strip():
            if not text.isdecimal():
                raise ValueError(f"{variable} is {text!r}; expected a whole number, 0 or more")
            margins[stage] = int(text)
        else:
            margins[stage] = checked_margin("sm_margin", default)
    return margins


def checked_margin(name: str, margin: int) -> int:
    check_integer(name, margin, 0)
    return margin


def default_device() -> torch.device:
    """The GPU if there is one, unless torch's default device is another than the CPU."""
    device = torch.get_default_device()
    return torch.device("cuda") if device.type == "cpu" and torch.cuda.is_available() else device


def deprecated_margin(name: str, stage: str) -> property:
    def read(module: Any) -> int:
        warn_deprecated(name, "the sm_margin argument")
        return module._sm_margins[stage]

    def write(module: Any, margin: int) -> None:
        # The caller is behind our __setattr__ and Module's.
        warn_deprecated(name, "the sm_margin argument", stacklevel=5)
        module._sm_margins[stage] = checked_margin(name, margin)

    return property(read, write)


def warn_deprecated(old: str, new: str, stacklevel: int = 3) -> None:
    warnings.warn(f"{old} is deprecated; use {new}", DeprecationWarning, stacklevel=stacklevel)

"""Finds what this Megatron has. A version number would not say: trainers pin unnamed commits."""

import functools
import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any


def find(path: str) -> Any:
    """What `module` or `module:name` means under `megatron.core`, or None."""
    module, _, name = path.partition(":")
    try:
        found = import_module(f"megatron.core.{module}")
    except ImportError:
        return None
    return getattr(found, name, None) if name else found


def find_all(*paths: str) -> tuple[Any, ...]:
    """Those that exist."""
    return tuple(filter(None, map(find, paths)))


@functools.cache
def takes(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters

"""The forwards that other libraries bind to a module in place of its class's.

Liger and the Hub's `kernels` bind a kernel's. Accelerate binds a wrapper, which calls the forward
that it found through another attribute.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType
from typing import Any

from torch import nn

from pytriton_ops.nn.replace.convention import Unsuitable

Forward = Callable[..., Any]

# What those libraries leave beside a forward: the Hub's record of it, and Liger's name for it.
TRACES = ("_kernel_repo", "extra_repr", "_get_name")
WRAPPING = ("forward", "_old_forward", "_hf_hook")  # these differ between modules that are alike


def reached_functions(module: nn.Module) -> list[Forward]:
    """The function that a call of the module reaches or, behind a wrapper, those that it may."""
    if "forward" not in vars(module):
        return [type(module).forward]
    bound = bound_functions(module)
    return [bound["forward"]] if "forward" in bound else list(bound.values())


def other_forward(module: nn.Module, is_ours: Callable[[Forward], bool]) -> Forward | None:
    """What a call of the module runs, unless that is ours or a wrapper that holds ours."""
    forward = vars(module).get("forward", type(module).forward)
    unread, seen = [forward, *reached_functions(module)], set()
    while unread:
        function = unread.pop()
        if id(function) not in seen and callable(function) and not isinstance(function, nn.Module):
            if is_ours(function):
                return None
            seen.add(id(function))
            unread += _held_by(function)
    return getattr(forward, "__func__", forward)


def _held_by(function: Forward) -> list[Any]:
    if inspect.ismethod(function):
        return [function.__func__]
    held = list(getattr(function, "__dict__", {}).values())
    if isinstance(function, functools.partial):
        return [*held, function.func, *function.args, *function.keywords.values()]
    cells = getattr(function, "__closure__", None) or ()
    return [*held, *[cell.cell_contents for cell in cells if cell != CellType()]]


def running_forward(module: nn.Module) -> Forward:
    """A norm's own forward, or the kernel's that stands for it."""
    for function in reached_functions(module):
        if function is type(module).forward or is_ligers(function) or _is_hubs(module, function):
            return function
    raise Unsuitable("its forward has been patched")


def is_ligers(function: Forward) -> bool:
    home = getattr(function, "__module__", None)
    return home == "liger_kernel.transformers.rms_norm" and function.__name__ == "forward"


def _is_hubs(module: nn.Module, function: Forward) -> bool:
    """Such a layer stands for the class's own forward, so that is the one to probe."""
    return "_kernel_repo" in vars(module) and function.__name__ == "forward"


def rebind(module: nn.Module, old: Forward, new: Forward) -> None:
    """Has calls reach `new` where they reached `old`, and leaves any wrapper around it."""
    attributes = vars(module)
    names = [name for name, function in bound_functions(module).items() if function is old]
    for name in names if "forward" in attributes else ["forward"]:
        attributes[name] = new.__get__(module)
    if bound_functions(module).get("forward") is type(module).forward:
        del attributes["forward"]


def bound_functions(module: nn.Module) -> dict[str, Forward]:
    """The module's attributes that are methods of its own, as plain functions."""
    return {
        name: value.__func__
        for name, value in vars(module).items()
        if inspect.ismethod(value) and value.__self__ is module
    }

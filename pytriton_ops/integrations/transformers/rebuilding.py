"""A copy of a function that sees another value under one of its module's names."""

import functools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from pytriton_ops.nn.replace.convention import Unsuitable

_WRAPPED = "its forward is wrapped in a way that cannot be copied"


def with_global(function: Callable[..., Any], name: str, value: Any) -> Callable[..., Any]:
    """The function's decorators are copied with it."""
    if not isinstance(function, FunctionType):
        raise Unsuitable(_WRAPPED)
    cells = function.__closure__ or ()
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        namespace = {**function.__globals__, name: value}
        del namespace["__name__"]  # or torch.compile would take it for the module's own
        return _copy(function, namespace, cells)

    if not any(_holds(cell, inner) for cell in cells):
        raise Unsuitable(_WRAPPED)
    new_inner = with_global(inner, name, value)
    cells = tuple(CellType(new_inner) if _holds(cell, inner) else cell for cell in cells)
    return functools.update_wrapper(_copy(function, function.__globals__, cells), new_inner)


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value  # an empty one has no contents


def _copy(function: FunctionType, namespace: dict[str, Any], cells: tuple[CellType, ...]) -> Any:
    code = function.__code__.replace()  # torch.compile keeps its graphs on the code object
    twin = FunctionType(code, namespace, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(twin, name, getattr(function, name))
    return twin

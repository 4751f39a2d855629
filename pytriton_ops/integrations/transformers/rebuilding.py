"""A copy of a function that reads one of its module's globals under another name."""

import dis
import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from pytriton_ops.integrations.patch import Unsupported

_WRAPPED = "its forward is wrapped in a way that cannot be copied"


def with_global_renamed(function: Callable[..., Any], old: str, new: str) -> Callable[..., Any]:
    """The function's decorators are copied with it. The copy sees later changes to the module."""
    if not isinstance(function, FunctionType):
        raise Unsupported(_WRAPPED)
    code, cells = function.__code__, function.__closure__ or ()
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        uses = [each for each in dis.get_instructions(code) if each.opcode in dis.hasname]
        if any(each.argval == old and each.opname != "LOAD_GLOBAL" for each in uses):
            raise Unsupported(f"its forward takes {old} from another module")
        names = tuple(new if name == old else name for name in code.co_names)
        return _copy(function, code.replace(co_names=names), cells)

    if not any(_holds(cell, inner) for cell in cells):
        raise Unsupported(_WRAPPED)
    new_inner = with_global_renamed(inner, old, new)
    cells = tuple(CellType(new_inner) if _holds(cell, inner) else cell for cell in cells)
    # torch.compile keeps its graphs on the code object, so that is copied too.
    return functools.update_wrapper(_copy(function, code.replace(), cells), new_inner)


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value  # an empty one has no contents


def _copy(function: FunctionType, code: CodeType, cells: tuple[CellType, ...]) -> Any:
    twin = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(twin, name, getattr(function, name))
    return twin

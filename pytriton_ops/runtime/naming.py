"""Names other libraries' functions in messages."""

import functools
from typing import Any


def name_of(function: Any) -> str:
    """By where its code lies, since `functools.wraps` copies `__module__`."""
    while isinstance(function, functools.partial):
        function = function.func
    module = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    return f"{module}.{getattr(function, '__qualname__', type(function).__name__)}"

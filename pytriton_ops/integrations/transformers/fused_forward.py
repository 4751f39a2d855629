"""A copy of a model's forward that calls the fused router loss."""

import inspect
import sys
from functools import partial
from types import ModuleType
from typing import Any

from pytriton_ops.integrations.transformers.rebuilding import with_global_renamed
from pytriton_ops.integrations.transformers.router_loss import (
    Loss,
    check_matches,
    fused_balance_loss,
)
from pytriton_ops.nn.replace.convention import Unsuitable
from pytriton_ops.nn.replace.forwards import Forward
from pytriton_ops.runtime.backends import Backend

_LOSS = "load_balancing_loss_func"  # what a modeling file calls it


def calls_the_loss(forward: Forward) -> bool:
    function = inspect.unwrap(forward)
    is_named = inspect.isfunction(function) and _LOSS in function.__code__.co_names
    return is_named and _LOSS in function.__globals__


def with_fused_loss(forward: Forward, backend: Backend | None) -> Forward:
    """The modeling file gains one private name, which only such copies read."""
    namespace = inspect.unwrap(forward).__globals__
    home, own = sys.modules.get(namespace.get("__name__", "")), namespace[_LOSS]
    if home is None or vars(home) is not namespace:
        raise Unsuitable("its forward belongs to no imported module")
    source = getattr(own, "__globals__", {}).get("__name__", "")
    if source != home.__name__ and not source.startswith("transformers."):
        raise Unsuitable(f"its {_LOSS} has been replaced")
    check_matches(own)
    name = f"_pytriton_ops_router_loss_{backend or 'default'}"
    fused = with_global_renamed(forward, _LOSS, name)
    namespace[name] = partial(_fused_unless_replaced, home, own, backend)
    return fused


def _fused_unless_replaced(
    home: ModuleType, own: Loss, backend: Backend | None, /, *args: Any, **kwargs: Any
) -> Any:
    current = getattr(home, _LOSS)
    if current is not own:
        return current(*args, **kwargs)
    return fused_balance_loss(own, backend, *args, **kwargs)

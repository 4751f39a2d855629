"""Finds the moment at which a library can be patched: imported, and with nothing half imported."""

import sys
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

# A patch imports from all of these, and they import each other.
_IMPORTED_BY_PATCHES = ("megatron.core.", "transformer_engine.", "pytriton_ops.")


def when_imported(package: str, action: Callable[[], None]) -> None:
    """Runs `action` before the import that brings in `package` returns, or now if it has."""
    import wrapt  # only here, since most programs never need it

    def attempt(module: Any) -> None:
        if (spec := _import_in_progress()) is not None:
            # It may yet fail and take the package with it, so the wait starts over.
            _when_finished(spec, lambda: when_imported(package, action))
            return
        parent, _, name = package.rpartition(".")
        if parent in sys.modules:
            setattr(sys.modules[parent], name, module)  # which Python does only after the hooks
        action()

    wrapt.register_post_import_hook(attempt, package)


def _import_in_progress() -> ModuleSpec | None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        spec: Any = frame.f_globals.get("__spec__")
        is_running = frame.f_code.co_name == "<module>" and getattr(spec, "_initializing", False)
        if is_running and f"{spec.name}.".startswith(_IMPORTED_BY_PATCHES):
            return spec
    return None


def _when_finished(spec: ModuleSpec, action: Callable[[], None]) -> None:
    """An import hook cannot join an import that has begun. Python marks its end on the spec."""
    vars(spec).setdefault("actions_at_end", []).append(action)
    spec.__class__ = _WatchedSpec


class _WatchedSpec(ModuleSpec):
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:
            super().__setattr__("__class__", ModuleSpec)
            for action in vars(self).pop("actions_at_end"):
                action()

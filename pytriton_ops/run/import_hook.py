"""Calls a function as soon as a package has been imported."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[], None]]] = {}


def when_imported(package: str, action: Callable[[], None]) -> None:
    """Runs `action` before the import of `package` returns, or now if that is in the past."""
    if package in sys.modules:
        action()
        return
    if not _waiting:
        sys.meta_path.insert(0, _finder)
    _waiting.setdefault(package, []).append(action)


class _Finder:
    """Finds what the other finders would, and wraps its loader."""

    _is_asking = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in _waiting or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        actions = _waiting.pop(self._spec.name, [])
        if actions and not _waiting:
            sys.meta_path.remove(_finder)
        for action in actions:
            action()


_finder: Any = _Finder()

"""Rebinds TE's three RMSNorm functions, wherever a module holds them."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar

import torch
import transformer_engine_torch as binding

from pytriton_ops.integrations.transformer_engine.functions import NormFunctions
from pytriton_ops.integrations.transformer_engine.report import PatchReport
from pytriton_ops.integrations.transformer_engine.version import require_known_version
from pytriton_ops.runtime.backends import Backend, check_backend_name

_NAMES = ("rmsnorm_fwd", "rmsnorm_bwd", "rmsnorm_bwd_add")

Functions = dict[str, Callable[..., Any]]


class Patch:
    """What `patch` returns. As a context manager, it calls `undo` on leaving.

    Attributes:
        report: Which calls ran on our kernels, and why the others did not.
    """

    _in_place: ClassVar["Patch | None"] = None

    def __init__(self, backend: Backend | None) -> None:
        self.report = PatchReport()
        self._theirs: Functions = {name: getattr(binding, name) for name in _NAMES}
        functions = NormFunctions(self._theirs, self.report, backend)
        # TE's functions end a compiled graph, and so must these, which count their calls.
        self._ours = {name: torch.compiler.disable(getattr(functions, name)) for name in _NAMES}
        _rebind(self._theirs, self._ours)
        Patch._in_place = self

    def undo(self) -> None:
        """Puts TE's own functions back. A second call does nothing."""
        if Patch._in_place is self:
            _rebind(self._ours, self._theirs)
            Patch._in_place = None

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch(*, backend: Backend | None = None) -> Patch:
    """Runs the RMSNorm of every TE module on our kernels, in models that are already built too.

    Args:
        backend: "cuda", "triton" or "torch". By default `PYTRITON_OPS_BACKEND`, else the best.
    """
    require_known_version()
    check_backend_name(backend)
    if Patch._in_place is not None:
        raise RuntimeError(
            "Transformer Engine is already patched; expected undo() on the earlier patch first"
        )
    return Patch(backend)


def _rebind(old: Functions, new: Functions) -> None:
    """TE imports these by name, so replacing only the binding's would miss every forward."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")  # a lazy module stays unloaded
            namespace.update({name: new[name] for name in old if namespace.get(name) is old[name]})

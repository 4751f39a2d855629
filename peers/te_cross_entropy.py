"""Transformer Engine's own cross entropy. It is all Triton, so it needs none of TE's binding."""

import importlib.util
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_IGNORE_INDEX = -100


def unavailable_reason() -> str | None:
    try:
        _launchers()
    except FileNotFoundError as error:
        return f"TE's Triton cross entropy was not found: {error}"
    return None


class CrossEntropy(torch.autograd.Function):
    """As `parallel_cross_entropy` by default, for [tokens, classes]. It allows a second backward,
    which is wrong but takes as long."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        losses, *saved, _, _, _ = _launchers().cross_entropy_forward(
            logits[None], labels[None], smoothing, False, None, _IGNORE_INDEX, False
        )
        ctx.save_for_backward(*saved)
        ctx.smoothing = smoothing
        return losses[0]

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> Any:
        grad = _launchers().cross_entropy_backward(
            *ctx.saved_tensors, None, loss_grad[None], ctx.smoothing, False, 0, 1, _IGNORE_INDEX
        )
        return grad[0], *[None] * (len(ctx.needs_input_grad) - 1)


@cache
def _launchers() -> ModuleType:
    """Loads two files, and none of the packages around them, which would import the binding."""
    installed = importlib.util.find_spec("transformer_engine")
    own = Path(sys.prefix, "te-core", "transformer_engine")
    package = Path(installed.origin).parent if installed and installed.origin else own
    for part in "common", "pytorch":
        name = f"transformer_engine.{part}.triton.cross_entropy"
        if name not in sys.modules:
            path = package / part / "triton/cross_entropy.py"
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec is not None and spec.loader is not None
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            sys.modules[name] = module
    return sys.modules[name]

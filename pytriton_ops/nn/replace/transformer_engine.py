"""Recognises Transformer Engine's norms. They run only on a GPU, so they are read, not probed."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from pytriton_ops.nn.replace.convention import Convention, Unsuitable


def has_folded_norm(module: nn.Module) -> bool:
    """True of `LayerNormLinear`, `LayerNormMLP` and Megatron's subclasses of them."""
    is_rms = getattr(module, "normalization", None) == "RMSNorm"
    return is_rms and "layer_norm_weight" in module._parameters


def is_te_norm(module: nn.Module) -> bool:
    return _ops() is not None and isinstance(module, _ops().RMSNorm)


def te_convention(module: Any, ancestors: Iterable[nn.Module]) -> Convention:
    ops = _ops()
    for method in ("forward", "op_forward", "op_backward"):
        if getattr(type(module), method) is not getattr(ops.RMSNorm, method):
            raise Unsuitable(f"it overrides the {method} of TE's RMSNorm")
    if any(isinstance(parent, ops.Sequential | ops.FusibleOperation) for parent in ancestors):
        raise Unsuitable("TE fuses it with its neighbours in a te.ops.Sequential")
    return Convention(module.eps, True, bool(module.zero_centered_gamma), output_dtype="te")


def _ops() -> Any:
    # No module of TE's can exist before someone has imported it.
    return sys.modules.get("transformer_engine.pytorch.ops")

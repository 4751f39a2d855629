"""The norms of mamba-ssm and flash-linear-attention run only on a GPU, so they are read.

All of them compute in float32, and round once to the input's dtype.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from pytriton_ops.nn.replace.candidates import forward_arguments, names_read_by
from pytriton_ops.nn.replace.convention import Convention, Gating, Unsuitable

RESIDUAL_OPTIONS = ("residual", "prenorm", "residual_in_fp32")


def _plain(module: Any) -> Convention:
    has_weight = module.weight is not None
    has_offset = has_weight and getattr(module, "zero_centered_weight", False)
    return Convention(module.eps, has_weight, bool(has_offset))


def _grouped_and_gated(module: Any) -> Convention:
    gating = Gating("silu", gate_first=not module.norm_before_gate)
    return Convention(module.eps, True, group_size=module.group_size, gating=gating)


def _gated(module: Any) -> Convention:
    if module.activation not in ("swish", "silu", "sigmoid"):
        raise Unsuitable(f"its activation, {module.activation!r}, is no known convention")
    gating = Gating("sigmoid" if module.activation == "sigmoid" else "silu", gate_first=False)
    return Convention(module.eps, module.weight is not None, gating=gating)


class _Known(NamedTuple):
    package: str
    forward: str
    arguments: tuple[str, ...]
    names: str  # all that the forward may read, beside its weight, bias and eps
    read: Callable[[Any], Convention]


_KNOWN = (
    _Known(
        "mamba_ssm.ops.triton.layernorm_gated",
        "RMSNorm.forward",
        ("x", "z"),
        "rmsnorm_fn group_size norm_before_gate",
        _grouped_and_gated,
    ),
    _Known(
        "mamba_ssm.ops.triton.layer_norm",
        "RMSNorm.forward",
        ("x", *RESIDUAL_OPTIONS),
        "rms_norm_fn drop p",  # a dropout would be a child, and so leave the norm as it is
        _plain,
    ),
    _Known(
        "fla.modules",
        "RMSNormGated.forward",
        ("x", "z"),
        "rmsnorm_fn group_size norm_before_gate",
        _grouped_and_gated,
    ),
    _Known(
        "fla.modules",
        "FusedRMSNormGated.forward",
        ("x", "g", *RESIDUAL_OPTIONS),
        "rms_norm_gated activation",
        _gated,
    ),
    _Known(
        "fla.modules",
        "RMSNorm.forward",
        ("x", *RESIDUAL_OPTIONS),
        "rms_norm zero_centered_weight float",
        _plain,
    ),
)


def is_known(kind: type[nn.Module]) -> bool:
    return _entry_for(kind) is not None


def convention_of(module: nn.Module) -> Convention:
    """A later release may add a setting, which no probe would be there to find."""
    kind = type(module)
    known, arguments = _entry_for(kind), forward_arguments(kind)
    assert known is not None
    if arguments != known.arguments:
        raise Unsuitable(f"it cannot be probed, and its forward takes ({', '.join(arguments)})")
    if unknown := names_read_by(kind) - {"weight", "bias", "eps", *known.names.split()}:
        raise Unsuitable(f"it cannot be probed, and its forward reads {', '.join(sorted(unknown))}")
    return known.read(module)


def _entry_for(kind: type[nn.Module]) -> _Known | None:
    """By where the forward's code lies, since a wrapper copies its `__module__`."""
    home = getattr(kind.forward, "__globals__", {}).get("__name__", "")
    for known in _KNOWN:
        is_home = f"{home}.".startswith(f"{known.package}.")
        if is_home and kind.forward.__qualname__ == known.forward:
            return known
    return None

"""The rules by which RMSNorm modules choose their output's dtype."""

from collections.abc import Callable

import torch
from torch import Tensor

from pytriton_ops.runtime import torch_private

_Rule = Callable[[Tensor, Tensor | None], torch.dtype]

# Where autocast runs torch's own norm in fp32, which depends on torch's version.
_TORCH_WIDENS_ON = tuple(
    kind
    for kind in ("cpu", "cuda")
    if torch_private.has_kernel_for("aten::rms_norm", f"Autocast{kind.upper()}")
)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def _as_te(x: Tensor, weight: Tensor | None) -> torch.dtype:
    may_cast = torch_private.any_autocast_may_be_on()  # the cheapest question, and usually false
    return (may_cast and _autocast_dtype(x)) or (x if weight is None else weight).dtype


def _as_input(x: Tensor, _weight: Tensor | None) -> torch.dtype:
    return x.dtype


def _as_weight(x: Tensor, weight: Tensor | None) -> torch.dtype:
    return (x if weight is None else weight).dtype


def _as_promoted(x: Tensor, weight: Tensor | None) -> torch.dtype:
    if weight is None or weight.dtype == x.dtype:
        return x.dtype
    return torch.float64 if torch.float64 in (x.dtype, weight.dtype) else torch.float32


def _as_torch(x: Tensor, _weight: Tensor | None) -> torch.dtype:
    is_cast = torch_private.any_autocast_may_be_on() and _autocast_dtype(x)
    if is_cast and x.dtype != torch.float64 and x.device.type in _TORCH_WIDENS_ON:
        return torch.float32
    return x.dtype


OUTPUT_DTYPES: dict[str, _Rule] = {
    "input": _as_input,
    "promoted": _as_promoted,
    "te": _as_te,
    "torch": _as_torch,
    "weight": _as_weight,
}

"""The override for the gated norm of torchtitan's Qwen3.5 and Kimi K3."""

from typing import Any

from torch import Tensor
from torchtitan.models import common

from pytriton_ops.integrations.torchtitan.fused_norm import (
    FusedNorm,
    find_stock_norm,
    register_override,
)
from pytriton_ops.norm import gated_rms_norm

__all__ = ["FusedRMSNormGated", "fused_gated_norm"]

_Stock: Any = find_stock_norm("common:GatedRMSNorm", "qwen3_5.model:RMSNormGated")
_SILU, _SIGMOID = getattr(common, "SiLU", None), getattr(common, "Sigmoid", None)


class FusedRMSNormGated(FusedNorm, _Stock, stock=_Stock):
    """weight * norm(x) * activation(gate) on the fused kernels, rounded once."""

    def _fused(self, x: Tensor, gate: Tensor) -> Tensor:
        activation = self._activation()
        return gated_rms_norm(
            x, gate, self.weight, self.eps, activation=activation, **self._options
        )

    def _activation(self) -> Any:
        function = getattr(self, "activation_fn", None)  # a norm without one has SiLU built in
        if function is None or type(function) is _SILU:
            return "silu"
        return "sigmoid" if type(function) is _SIGMOID else None

    def _why_unsupported(self) -> str | None:
        if self._activation() is None:
            return f"its activation is {type(self.activation_fn).__name__}, not SiLU or Sigmoid"
        return super()._why_unsupported()


fused_gated_norm = register_override(FusedRMSNormGated, f"{__name__}.fused_gated_norm")

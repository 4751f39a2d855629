"""Overrides for the two norms of torchtitan's Qwen3.5."""

from typing import Any

from torch import Tensor

from pytriton_ops.integrations.torchtitan.fused_norm import (
    FusedNorm,
    find_stock_norm,
    register_override,
)
from pytriton_ops.integrations.torchtitan.gated import FusedRMSNormGated
from pytriton_ops.norm import rms_norm

__all__ = ["FusedOffsetRMSNorm", "FusedRMSNormGated", "fused_gated_norm", "fused_offset_norm"]

_Stock: Any = find_stock_norm("qwen3_5.model:OffsetRMSNorm")


class FusedOffsetRMSNorm(FusedNorm, _Stock, stock=_Stock):
    """(1 + weight) * norm(x) on the fused kernels."""

    def _fused(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, zero_centered_gamma=True, **self._options)


fused_offset_norm = register_override(FusedOffsetRMSNorm, f"{__name__}.fused_offset_norm")
fused_gated_norm = register_override(FusedRMSNormGated, f"{__name__}.fused_gated_norm")

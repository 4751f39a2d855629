"""The override for the norm of torchtitan's Muse Glimmer."""

from typing import Any

from torch import Tensor

from pytriton_ops.integrations.torchtitan.fused_norm import (
    FusedNorm,
    find_stock_norm,
    register_override,
)
from pytriton_ops.norm import rms_norm

__all__ = ["FusedRMSGainCenterNorm", "fused_gain_center_norm"]

_Stock: Any = find_stock_norm("muse_glimmer.model:RMSGainCenterNorm")


class FusedRMSGainCenterNorm(FusedNorm, _Stock, stock=_Stock):
    """(weight + gain_center) * norm(x) on the fused kernels."""

    gain_center: float

    def _fused(self, x: Tensor) -> Tensor:
        # torchtitan rounds this sum to the weight's dtype, which zero_centered_gamma would not.
        return rms_norm(x, self.weight + self.gain_center, self.eps, **self._options)


fused_gain_center_norm = register_override(
    FusedRMSGainCenterNorm, f"{__name__}.fused_gain_center_norm"
)

"""The override for the norm of torchtitan's Muse Spark."""

from typing import Any

from torch import Tensor

from pytriton_ops.integrations.torchtitan.fused_norm import (
    FusedNorm,
    find_stock_norm,
    register_override,
)
from pytriton_ops.norm import rms_norm

__all__ = ["FusedMuseSparkRMSNorm", "fused_gain_center_norm"]

_Stock: Any = find_stock_norm("muse_spark.model:MuseSparkRMSNorm")


class FusedMuseSparkRMSNorm(FusedNorm, _Stock, stock=_Stock):
    """(weight + gain_center) * norm(x) on the fused kernels, with the sum rounded to x's dtype."""

    gain_center: float

    def _fused(self, x: Tensor) -> Tensor:
        gain = None if self.weight is None else (self.weight + self.gain_center).to(x.dtype)
        return rms_norm(x, gain, self.eps, **self._options)


fused_gain_center_norm = register_override(
    FusedMuseSparkRMSNorm, f"{__name__}.fused_gain_center_norm"
)

"""The override for the norm of torchtitan's Muse Glimmer."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torchtitan.config.override import derive, override
from torchtitan.models.muse_glimmer.model import RMSGainCenterNorm

from pytriton_ops.norm import check_settings, rms_norm
from pytriton_ops.runtime.backends import Backend

__all__ = ["FusedRMSGainCenterNorm", "fused_gain_center_norm"]


class FusedRMSGainCenterNorm(RMSGainCenterNorm):
    """(weight + gain_center) * norm(x) on the fused kernels."""

    @dataclass(kw_only=True, slots=True)
    class Config(RMSGainCenterNorm.Config):
        sm_margin: int = 0
        backend: Backend | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.options: dict[str, Any] = {"sm_margin": config.sm_margin, "backend": config.backend}
        check_settings(config.eps, **self.options)

    def forward(self, x: Tensor) -> Tensor:
        # torchtitan rounds this sum to the weight's dtype, which zero_centered_gamma would not.
        return rms_norm(x, self.weight + self.gain_center, self.eps, **self.options)


@override(target=RMSGainCenterNorm.Config, exact=True, description="pytriton_ops' fused RMSNorm")
def fused_gain_center_norm(
    config: RMSGainCenterNorm.Config, *, sm_margin: int = 0, backend: Backend | None = None
) -> FusedRMSGainCenterNorm.Config:
    return derive(config, FusedRMSGainCenterNorm.Config, sm_margin=sm_margin, backend=backend)

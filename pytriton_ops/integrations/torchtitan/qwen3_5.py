"""Overrides for the two norms of torchtitan's Qwen3.5.

They stand apart because that model can be imported only with flash-linear-attention installed.
"""

from dataclasses import dataclass
from typing import Any

import spmd_types
from torch import Tensor
from torchtitan.config.override import derive, override
from torchtitan.models.qwen3_5.model import OffsetRMSNorm, RMSNormGated

from pytriton_ops.norm import GatedRMSNormFunction, check_settings, gated_rms_norm, rms_norm
from pytriton_ops.runtime.backends import Backend

__all__ = ["FusedOffsetRMSNorm", "FusedRMSNormGated", "fused_gated_norm", "fused_offset_norm"]


@spmd_types.register_decomposition(GatedRMSNormFunction)
def _shards_like(x: Tensor, gate: Tensor, weight: Tensor | None, _settings: Any) -> Tensor:
    """Tells --debug.spmd_typechecking how the result is sharded. Its values are never computed."""
    y = x.detach() * gate.detach()
    y = y * (y * y).sum(-1, keepdim=True).rsqrt()
    return y if weight is None else y * weight.detach()


class FusedOffsetRMSNorm(OffsetRMSNorm):
    """(1 + weight) * norm(x) on the fused kernels. Its state, sharding and init are unchanged."""

    @dataclass(kw_only=True, slots=True)
    class Config(OffsetRMSNorm.Config):
        sm_margin: int = 0
        backend: Backend | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.options: dict[str, Any] = {"sm_margin": config.sm_margin, "backend": config.backend}
        check_settings(config.eps, **self.options)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, zero_centered_gamma=True, **self.options)


class FusedRMSNormGated(RMSNormGated):
    """weight * norm(x) * silu(gate) on the fused kernels. It rounds once, and torchtitan twice."""

    @dataclass(kw_only=True, slots=True)
    class Config(RMSNormGated.Config):
        sm_margin: int = 0
        backend: Backend | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.options: dict[str, Any] = {"sm_margin": config.sm_margin, "backend": config.backend}
        check_settings(config.eps, **self.options)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(x, gate, self.weight, self.eps, **self.options)


@override(target=OffsetRMSNorm.Config, exact=True, description="pytriton_ops' fused offset norm")
def fused_offset_norm(
    config: OffsetRMSNorm.Config, *, sm_margin: int = 0, backend: Backend | None = None
) -> FusedOffsetRMSNorm.Config:
    return derive(config, FusedOffsetRMSNorm.Config, sm_margin=sm_margin, backend=backend)


@override(target=RMSNormGated.Config, exact=True, description="pytriton_ops' fused gated norm")
def fused_gated_norm(
    config: RMSNormGated.Config, *, sm_margin: int = 0, backend: Backend | None = None
) -> FusedRMSNormGated.Config:
    return derive(config, FusedRMSNormGated.Config, sm_margin=sm_margin, backend=backend)

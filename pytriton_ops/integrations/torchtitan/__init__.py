"""Puts the fused RMSNorm into any torchtitan model, from the command line:

--override.imports pytriton_ops.integrations.torchtitan.fused_rms_norm
"""

from dataclasses import dataclass
from typing import Any

import spmd_types
from torch import Tensor
from torchtitan.config.override import derive, override
from torchtitan.models.common import RMSNorm

from pytriton_ops.norm import RMSNormFunction, check_settings, rms_norm
from pytriton_ops.runtime.backends import Backend

__all__ = ["FusedRMSNorm", "fused_rms_norm"]


@spmd_types.register_decomposition(RMSNormFunction)
def _shards_like(x: Tensor, residual: Tensor | None, weight: Tensor | None, settings: Any) -> Any:
    """Tells --debug.spmd_typechecking how results are sharded. Its values are never computed."""
    # Detached, or checkpointing would count tensors that a recomputation does not save.
    total = x.detach() if residual is None else x.detach() + residual.detach()
    y = total * (total * total).sum(-1, keepdim=True).rsqrt()
    y = y if weight is None else y * weight.detach()
    return (y, total) if RMSNormFunction.returns_sum(settings) else y


class FusedRMSNorm(RMSNorm):
    """torchtitan's RMSNorm on the fused kernels. Its state, sharding and init are unchanged."""

    @dataclass(kw_only=True, slots=True)
    class Config(RMSNorm.Config):
        sm_margin: int = 0
        backend: Backend | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        check_settings(config.eps, sm_margin=config.sm_margin, backend=config.backend)
        self.sm_margin = config.sm_margin
        self.backend = config.backend

    def forward(self, input: Tensor) -> Tensor:  # torchtitan's sharding rules go by this name
        return rms_norm(
            input, self.weight, self.eps, sm_margin=self.sm_margin, backend=self.backend
        )


# Subclasses, such as RMSGainCenterNorm, compute something else.
@override(target=RMSNorm.Config, exact=True, description="pytriton_ops' fused RMSNorm")
def fused_rms_norm(
    config: RMSNorm.Config, *, sm_margin: int = 0, backend: Backend | None = None
) -> FusedRMSNorm.Config:
    """The override. Its options are those of `rms_norm`, given as JSON after an equals sign."""
    return derive(config, FusedRMSNorm.Config, sm_margin=sm_margin, backend=backend)

"""Puts the fused RMSNorm into any torchtitan model, from the command line:

--override pytriton_ops.integrations.torchtitan.fused_rms_norm

In torchtitan 0.3 that option is `--override.imports`.
"""

from typing import Any

import spmd_types
from torch import Tensor

from pytriton_ops.integrations.torchtitan.fused_norm import (
    FusedNorm,
    find_stock_norm,
    register_override,
)
from pytriton_ops.integrations.torchtitan.reporting import report
from pytriton_ops.norm import RMSNormFunction, rms_norm

__all__ = ["FusedRMSNorm", "fused_rms_norm", "report"]

_Stock: Any = find_stock_norm("common:RMSNorm")


@spmd_types.register_decomposition(RMSNormFunction)
def _shards_like(
    x: Tensor, residual: Tensor | None, gate: Tensor | None, weight: Tensor | None, settings: Any
) -> Any:
    """Tells `debug.spmd_typechecking` how results are sharded. Its values are never computed."""
    # Detached, or checkpointing would count tensors that a recomputation does not save.
    total = x.detach() if residual is None else x.detach() + residual.detach()
    y = total if gate is None else total * gate.detach()
    y = y * (y * y).sum(-1, keepdim=True).rsqrt()
    y = y if weight is None else y * weight.detach()
    return (y, total) if RMSNormFunction.returns_sum(settings) else y


# Its sharding rules say "input", even where the stock forward is torch's and says "x".
class FusedRMSNorm(FusedNorm, _Stock, stock=_Stock, input_name="input"):
    """torchtitan's RMSNorm on the fused kernels. Its state, sharding and init are unchanged."""

    def _fused(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, **self._options)


fused_rms_norm = register_override(FusedRMSNorm, f"{__name__}.fused_rms_norm")

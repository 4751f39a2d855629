"""flash-linear-attention's fused gated norms, in Triton."""

from fla.modules.norm import fused_norm_gate, layernorm_gated
from torch import Tensor

import gpusim
from bench.cases import EPS, Case
from bench.providers.implementation import Implementation


def build(_variant: None, case: Case, _sm_margin: int) -> Implementation:
    if gpusim.is_active():
        _never_tune()

    def gated(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return fused_norm_gate.rms_norm_gated(x, gate, weight, None, "swish", eps=EPS)

    def in_groups(x: Tensor, *tensors: Tensor) -> Tensor:
        gate = tensors[0] if case.has_gate else None
        return layernorm_gated.rmsnorm_fn(
            x, tensors[-1], None, gate, EPS, case.group_size, norm_before_gate=False
        )

    return Implementation(gated if case.operation == "gated" else in_groups)


def _never_tune() -> None:
    """The simulator has no times to tune by, so each kernel keeps its first configuration."""
    for kernel in vars(fused_norm_gate).values():
        if configs := getattr(getattr(kernel, "fn", None), "configs", None):
            del configs[1:]

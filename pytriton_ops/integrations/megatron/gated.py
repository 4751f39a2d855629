"""The output norm of Megatron's delta nets, fused with the gate that follows it."""

import dataclasses
from typing import Any

from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNet2, KimiDeltaAttention
from megatron.core.ssm.gated_delta_product import GatedDeltaProductMixerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixerSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from pytriton_ops import GatedRMSNorm
from pytriton_ops.integrations.megatron.norm import MegatronRMSNorm
from pytriton_ops.integrations.megatron.spec_tree import class_of, with_slot

WITH_A_BUILT_IN_NORM = (MambaMixerSubmodules, GatedDeltaProductMixerSubmodules)


class MegatronGatedRMSNorm(MegatronRMSNorm, GatedRMSNorm):
    """It takes `MegatronRMSNorm`'s arguments, and `activation`."""

    def __init__(self, *args: Any, activation: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation

    def forward(self, input: Tensor, gate: Tensor | None = None) -> Tensor:
        self._require_patch()
        return GatedRMSNorm.forward(self, input, gate)


class _FusedGate:
    out_norm: MegatronGatedRMSNorm

    def _apply_gated_norm(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.out_norm(x, gate.reshape(x.shape))


class FusedGatedDeltaNet(_FusedGate, GatedDeltaNet):
    pass


class FusedGatedDeltaNet2(_FusedGate, GatedDeltaNet2):
    pass


class FusedKimiDeltaAttention(_FusedGate, KimiDeltaAttention):
    pass


_FUSED = {
    GatedDeltaNet: (FusedGatedDeltaNet, "silu"),
    GatedDeltaNet2: (FusedGatedDeltaNet2, "silu"),
    KimiDeltaAttention: (FusedKimiDeltaAttention, "sigmoid"),
}


def obstacle_to_fusing(layer: Any, config: TransformerConfig) -> str | None:
    if not isinstance(layer, ModuleSpec) or class_of(layer) not in _FUSED:
        return "the layer is not a ModuleSpec of one of Megatron's own delta nets"
    activation = config.activation_func.__name__
    if _FUSED[layer.module][1] == "silu" and activation not in ("silu", "swish"):
        return f"the activation is {activation}, and only SiLU and sigmoid gates are fused"
    return None


def with_fused_gate(layer: ModuleSpec, norm: ModuleSpec) -> ModuleSpec:
    """`norm` is the spec of the plain norm that would otherwise fill the slot."""
    fused, activation = _FUSED[layer.module]
    norm = ModuleSpec(MegatronGatedRMSNorm, params={**norm.params, "activation": activation})
    return with_slot(dataclasses.replace(layer, module=fused), "out_norm", norm)

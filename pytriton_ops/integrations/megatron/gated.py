"""The output norm of Megatron's delta nets, fused with the gate that follows it."""

import dataclasses
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from pytriton_ops import GatedRMSNorm, gated_rms_norm
from pytriton_ops.integrations.comparison import Pairs
from pytriton_ops.integrations.megatron.features import find, find_all
from pytriton_ops.integrations.megatron.norm import MegatronRMSNorm
from pytriton_ops.integrations.megatron.spec_tree import class_of, with_slot
from pytriton_ops.integrations.megatron.stand_ins import config_with, stand_in
from pytriton_ops.integrations.megatron.stock_norm import compare_norms
from pytriton_ops.integrations.part import Part

PART = "the gated norms"
WITH_A_BUILT_IN_NORM = find_all(
    "ssm.mamba_mixer:MambaMixerSubmodules",
    "ssm.gated_delta_product:GatedDeltaProductMixerSubmodules",
)


class MegatronGatedRMSNorm(MegatronRMSNorm, GatedRMSNorm):
    """It takes `MegatronRMSNorm`'s arguments, `activation`, and the part for calls with a gate."""

    def __init__(
        self, *args: Any, activation: Any, gate_part: Part | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation
        self.gate_part = gate_part or Part(PART)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"gate_part": Part(PART), **state})

    def forward(self, input: Tensor, gate: Tensor | None = None) -> Tensor:
        if gate is None:
            return MegatronRMSNorm.forward(self, input)
        self._require_patch()
        return self.gate_part.run(GatedRMSNorm.forward, self, input, gate)


MegatronGatedRMSNorm.__name__ = MegatronRMSNorm.__name__


class _FusedGate:
    out_norm: MegatronGatedRMSNorm
    config: TransformerConfig

    def _apply_gated_norm(self, x: Tensor, gate: Tensor) -> Tensor:
        if x.is_cuda and not self.out_norm.gate_part.is_trusted(partial(self._compare, x)):
            return self._stock_gated_norm(self.out_norm, x, gate)
        return self.out_norm(x, gate.reshape(x.shape))

    def _stock_gated_norm(self, norm: Any, x: Tensor, gate: Tensor) -> Tensor:
        # Megatron's own fusion accepts only TE's module.
        config = config_with(self.config, gdn_gated_output_norm_fusion=False)
        twin = stand_in(self, out_norm=norm, config=config)
        return super(_FusedGate, twin)._apply_gated_norm(x, gate)  # type: ignore[misc]

    def _compare(self, like: Tensor, generator: torch.Generator) -> Pairs:
        norm, (width,) = self.out_norm, self.out_norm.normalized_shape

        def ours(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
            settings = norm.settings_as_built()
            return gated_rms_norm(x, gate, weight, activation=norm.activation, **settings)

        def stock(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
            plain: Any = partial(norm.stock, weight=weight)
            plain.weight = weight
            return self._stock_gated_norm(plain, x, gate)

        shapes = {"x": (1, 4, 2, width), "the gate": (1, 4, 2, width), "the weight": (width,)}
        return compare_norms(ours, stock, shapes, like.device, norm.weight.dtype, generator)


_FUSED: dict[type, tuple[type, str]] = {}


def _fused_class(name: str, activation: str) -> Any:
    """None if this release lacks the layer. Megatron-Bridge chooses shardings by `__name__`."""
    if (stock := find(f"ssm.gated_delta_net:{name}")) is None:
        return None
    names = {"__module__": __name__, "__qualname__": f"Fused{name}"}  # which pickles use
    _FUSED[stock] = type(name, (_FusedGate, stock), names), activation
    return _FUSED[stock][0]


FusedGatedDeltaNet = _fused_class("GatedDeltaNet", "silu")
FusedGatedDeltaNet2 = _fused_class("GatedDeltaNet2", "silu")
FusedKimiDeltaAttention = _fused_class("KimiDeltaAttention", "sigmoid")


def why_not_fused(layer: Any, config: TransformerConfig) -> str | None:
    if not isinstance(layer, ModuleSpec) or class_of(layer) not in _FUSED:
        return "the layer is not a ModuleSpec of one of Megatron's own delta nets"
    if not hasattr(layer.module, "_apply_gated_norm"):
        return "this release's layer has no _apply_gated_norm"
    activation = config.activation_func.__name__
    if _FUSED[layer.module][1] == "silu" and activation not in ("silu", "swish"):
        return f"the activation is {activation}, and only SiLU and sigmoid gates are fused"
    return None


def with_fused_gate(layer: ModuleSpec, norm: ModuleSpec, part: Part) -> ModuleSpec:
    """`norm` is the spec of the plain norm that would otherwise fill the slot."""
    fused, activation = _FUSED[layer.module]
    params = {**norm.params, "activation": activation, "gate_part": part}
    norm = ModuleSpec(MegatronGatedRMSNorm, params=params)
    return with_slot(dataclasses.replace(layer, module=fused), "out_norm", norm)

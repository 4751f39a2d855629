"""Puts the fused norm and router into a spec."""

import dataclasses
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from megatron.core.transformer import attention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from pytriton_ops.integrations.megatron import folded, gated, norm, router, spec_tree
from pytriton_ops.integrations.megatron.features import find, find_all
from pytriton_ops.integrations.megatron.norm import MegatronRMSNorm
from pytriton_ops.integrations.megatron.report import SpecReport
from pytriton_ops.integrations.megatron.router import FusedLossRouter
from pytriton_ops.integrations.part import Part
from pytriton_ops.runtime.backends import Backend, check_backend_name

Spec = TypeVar("Spec")

_TE_NORM = find("extensions.transformer_engine:TENorm")
_TE_RESIDUAL_NORMS = find_all("extensions.transformer_engine_spec_provider:_TENormWithResidual")
_TE_NORMS = (_TE_NORM, *_TE_RESIDUAL_NORMS)
_STOCK_NORMS = _TE_NORMS + (
    find_all("ops.norm.torch_norm:WrappedTorchNorm", "ops.norm.liger_norm:LigerRMSNorm")
    or find_all("transformer.torch_norm:WrappedTorchNorm")
)
_RESIDUAL_SLOTS = ("input_layernorm", "pre_cross_attn_layernorm", "pre_mlp_layernorm")
_QK_SLOTS = ("q_layernorm", "k_layernorm")


def convert_spec(
    spec: Spec,
    config: TransformerConfig,
    *,
    unfold: bool = False,
    exact_weight_grad: bool = False,
    backend: Backend | None = None,
    self_check: bool = True,
) -> tuple[Spec, SpecReport]:
    """Returns a copy of `spec` with the fused norm and router in its slots, and a report.

    Models built from the two specs load each other's distributed checkpoints.

    Args:
        spec: That of a layer, a block, an MTP block or a hybrid stack. None, which is the MTP spec
            of a pipeline stage without MTP, comes back as None.
        config: The one that the model will be built with.
        unfold: Also take the norms out of TE's linear layers.
        exact_weight_grad: Sum the norms' weight gradients exactly. It needs `patch()`.
        backend: "cuda", "triton" or "torch". By default `PYTRITON_OPS_BACKEND`, else the best.
        self_check: Compare the norms and the router losses with Megatron's once, in the first
            forward, and keep Megatron's arithmetic if they differ.
    """
    if spec is not None and spec_tree.submodules_of(spec) is None:
        raise TypeError(
            f"spec is of type {type(spec).__name__}, with no submodules; expected a ModuleSpec, "
            "or a dataclass such as TransformerBlockSubmodules"
        )
    if not isinstance(config, TransformerConfig):
        raise TypeError(f"config is of type {type(config).__name__}; expected a TransformerConfig")
    check_backend_name(backend)

    conversion = _Conversion(config, unfold, exact_weight_grad, backend, self_check)
    converted = conversion.convert(spec, "")
    if isinstance(spec_tree.submodules_of(spec), TransformerLayerSubmodules):
        conversion.report.left["the final norm"] = (
            "a layer's spec has no slot for it; convert what get_gpt_decoder_block_spec returns"
        )
    return converted, conversion.report


@dataclass(frozen=True)
class _Conversion:
    config: TransformerConfig
    unfold: bool
    exact_weight_grad: bool
    backend: Backend | None
    self_check: bool
    report: SpecReport = field(default_factory=SpecReport)

    def convert(self, spec: Any, prefix: str) -> Any:
        if not dataclasses.is_dataclass(spec_tree.submodules_of(spec)):
            return spec
        spec = self._convert_gate(self._convert_folds(spec, prefix), prefix)
        submodules = spec_tree.submodules_of(spec)
        slots = {
            slot.name: self._convert_slot(spec, slot.name, prefix + slot.name)
            for slot in dataclasses.fields(submodules)
            if slot.init
        }
        return spec_tree.with_submodules(spec, dataclasses.replace(submodules, **slots))

    def _convert_slot(self, parent: Any, name: str, path: str) -> Any:
        held = spec_tree.slot_at(parent, name)
        if isinstance(held, list):
            return [self.convert(item, f"{path}[*].") for item in held]
        if name == "router":
            return self._convert_router(held, path)
        if name.endswith("norm"):
            return self._convert_norm(parent, name, path)
        if folded.holds_a_norm(held):
            self.report.left.setdefault(path, "folded into this linear layer, and no slot takes it")
            return held
        return self.convert(held, f"{path}.")

    def _convert_router(self, held: Any, path: str) -> Any:
        if held is TopKRouter:
            self.report.replaced[path] = "TopKRouter"
            return partial(FusedLossRouter, backend=self.backend, part=self._part(router.PART))
        if spec_tree.class_of(held) is not FusedLossRouter:
            self.report.left[path] = f"{_name(held)} is not Megatron's TopKRouter"
        return held

    def _convert_norm(self, parent: Any, name: str, path: str) -> Any:
        held = spec_tree.slot_at(parent, name)
        built = _TE_NORM if self._defaults_to_te_norm(parent, name) else spec_tree.class_of(held)
        if built in (None, IdentityOp, MegatronRMSNorm, gated.MegatronGatedRMSNorm):
            return held
        if (reason := self._reason_to_leave(built, name)) is not None:
            self.report.left[path] = reason
            return held
        if built in _TE_NORMS:
            asked = spec_tree.keywords_of(held).get("has_residual", False)
            has_residual = asked or built in _TE_RESIDUAL_NORMS
        else:
            has_residual = _takes_residual(parent, name)
        self.report.replaced[path] = _name(built)
        return self._norm(built, has_residual, extra_state=built in _TE_NORMS)

    def _defaults_to_te_norm(self, parent: Any, name: str) -> bool:
        return (
            name in _QK_SLOTS
            and hasattr(attention, "TENorm")  # where it is not, an empty slot means no norm
            and isinstance(spec_tree.submodules_of(parent), attention.SelfAttentionSubmodules)
            and spec_tree.slot_at(parent, name) is None
            and self.config.qk_layernorm
            and not self._is_on("qk_l2_norm")
        )

    def _reason_to_leave(self, built: Any, name: str) -> str | None:
        if self.config.normalization != "RMSNorm":
            return f"config.normalization is {self.config.normalization!r}"
        if built not in _STOCK_NORMS:
            return f"{_name(built)} is not one of Megatron's RMSNorm builders"
        if self._is_on("batch_invariant_mode"):
            return "batch_invariant_mode promises the bits of generation, which has the stock norm"
        if name == "out_norm" and self._is_on("gdn_gated_output_norm_fusion"):
            return "gdn_gated_output_norm_fusion computes it, and accepts only the stock module"
        if name == "k_norm":
            return "the sparse-attention indexer builds a LayerNorm here"
        if name in _QK_SLOTS and self._is_on("fused_single_qkv_rope"):
            return "fused_single_qkv_rope computes it, and accepts only TE's module"
        return None

    def _convert_folds(self, layer: Any, prefix: str) -> Any:
        for fold in folded.folds_in(layer, self.config):
            reason = self._reason_to_leave(_TE_NORM, "") or folded.why_not_unfolded(
                layer, fold, self.config
            )
            if reason is None and not self.unfold:
                reason = "folded into this linear layer; unfold=True replaces it"
            if reason is not None:
                self.report.left[prefix + fold.linear] = reason
                continue
            # A folded norm has no extra state of its own, so its checkpoints have no such key.
            ours = self._norm(_TE_NORM, _takes_residual(layer, fold.norm), extra_state=False)
            layer = folded.unfolded(layer, fold, ours)
            self.report.replaced[prefix + fold.linear] = f"holding the norm that is now {fold.norm}"
        return layer

    def _convert_gate(self, layer: Any, prefix: str) -> Any:
        """A delta net multiplies by the gate itself, so its class changes with its norm."""
        if isinstance(spec_tree.submodules_of(layer), gated.WITH_A_BUILT_IN_NORM):
            self.report.left[prefix + "norm"] = (
                "the mixer builds this gated norm itself, in no slot"
            )
        built = spec_tree.class_of(spec_tree.slot_at(layer, "out_norm"))
        if built not in _STOCK_NORMS or self._reason_to_leave(built, "") is not None:
            return layer
        if (reason := gated.why_not_fused(layer, self.config)) is not None:
            self.report.left[prefix + "out_norm's gate"] = reason
            return layer
        self.report.replaced[prefix + "out_norm"] = f"{_name(built)}, and a gate after it"
        plain = self._norm(built, False, extra_state=built in _TE_NORMS)
        return gated.with_fused_gate(layer, plain, self._part(gated.PART))

    def _norm(self, stock: Any, has_residual: bool, extra_state: bool) -> ModuleSpec:
        # Some slots are called and some go through build_module. A ModuleSpec serves both.
        params = {
            "has_residual": has_residual,
            "extra_state": extra_state,
            "exact_weight_grad": self.exact_weight_grad,
            "backend": self.backend,
            "part": self._part(norm.PART),
            "replaces": _TE_NORM if stock in _TE_RESIDUAL_NORMS else stock,
        }
        return ModuleSpec(MegatronRMSNorm, params=params)

    def _part(self, name: str) -> Part:
        return self.report.parts.setdefault(name, Part(name, self.self_check))

    def _is_on(self, option: str) -> bool:
        """A release that lacks the option lacks what it turns on."""
        return getattr(self.config, option, False)


def _takes_residual(layer: Any, name: str) -> bool:
    """Subclasses with residual streams of their own refuse a norm that returns one."""
    return name in _RESIDUAL_SLOTS and spec_tree.class_of(layer) is TransformerLayer


def _name(spec: Any) -> str:
    built = spec_tree.class_of(spec)
    return getattr(built, "__name__", repr(built))

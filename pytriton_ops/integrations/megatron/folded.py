"""Norms that Megatron folds into TE's linear layers, and how to take them out."""

from typing import Any, NamedTuple

from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_config import TransformerConfig

from pytriton_ops.integrations.megatron.features import find, find_all
from pytriton_ops.integrations.megatron.spec_tree import (
    class_of,
    slot_at,
    submodules_of,
    with_slot,
)

_PLAIN_LINEAR = find("extensions.transformer_engine:TEColumnParallelLinear")
_TE_FOLDED = find_all("extensions.transformer_engine:TELayerNormColumnParallelLinear")
_FOLDED = _TE_FOLDED + find_all(
    "tensor_parallel.inference_layers:InferenceLayerNormColumnParallelLinear"
)
_LATENT_ATTENTION = find_all("transformer.multi_latent_attention:MLASelfAttentionSubmodules")


class Fold(NamedTuple):
    """Two paths from a layer: the linear that holds a norm, and the empty slot that can take it."""

    linear: str
    norm: str


_FOLDS = (
    Fold("self_attention.linear_qkv", "input_layernorm"),
    Fold("self_attention.in_proj", "input_layernorm"),
    Fold("mlp.linear_fc1", "pre_mlp_layernorm"),
    Fold("mixer.in_proj", "norm"),
)
_LATENT_FOLDS = (
    Fold("self_attention.linear_q_up_proj", "self_attention.q_layernorm"),
    Fold("self_attention.linear_kv_up_proj", "self_attention.kv_layernorm"),
)


def holds_a_norm(spec: Any) -> bool:
    return class_of(spec) in _FOLDED


def folds_in(layer: Any, config: TransformerConfig) -> list[Fold]:
    """The folds of a layer's spec. Any other spec has none."""
    if slot_at(layer, "sharded_state_dict_keys_map") is None:
        return []
    latent = (
        _LATENT_FOLDS if getattr(config, "q_lora_rank", None) is not None else _LATENT_FOLDS[1:]
    )
    folds = [fold for fold in _FOLDS if class_of(slot_at(layer, fold.linear)) in _TE_FOLDED]
    if _has_latent_norms(layer, config):
        # Where it chooses, latent attention folds the norm of an empty slot into any linear.
        chooses = hasattr(class_of(slot_at(layer, "self_attention")), "_resolve_qk_norm_config")
        folds += [f for f in latent if chooses or class_of(slot_at(layer, f.linear)) in _TE_FOLDED]
    return [fold for fold in folds if slot_at(layer, fold.norm) in (None, IdentityOp)]


def _has_latent_norms(layer: Any, config: TransformerConfig) -> bool:
    return (
        isinstance(submodules_of(slot_at(layer, "self_attention")), _LATENT_ATTENTION)
        and config.multi_latent_attention
        and config.qk_layernorm
        and config.transformer_impl == "transformer_engine"
        and getattr(config, "experimental_attention_variant", None) is None
    )


def why_not_unfolded(layer: Any, fold: Fold, config: TransformerConfig) -> str | None:
    if fold.linear == "mlp.linear_fc1" and class_of(slot_at(layer, "mlp")) is not MLP:
        return f"{class_of(slot_at(layer, 'mlp')).__name__} needs its norm inside the linear layer"
    if config.tp_comm_overlap:
        return (
            "with tp_comm_overlap, Megatron overlaps the backward's communication, and obeys "
            "tp_comm_overlap_disable_qkv and _fc1, only in a linear layer that holds its norm"
        )
    if (
        fold.norm == "self_attention.q_layernorm"
        and config.tensor_model_parallel_size > 1
        and not config.sequence_parallel
    ):
        return (
            "Megatron sums any q_layernorm's gradient over tensor-parallel ranks, and without "
            "sequence parallelism each already holds all of this one"
        )
    return None


def unfolded(layer: Any, fold: Fold, norm: Any) -> Any:
    """The layer's spec with `norm` before a plain linear, under the same checkpoint key."""
    keys = slot_at(layer, "sharded_state_dict_keys_map")
    keys = {**keys, f"{fold.norm}.": f"{fold.linear}.layer_norm_"}
    layer = with_slot(layer, "sharded_state_dict_keys_map", keys)
    layer = with_slot(layer, fold.linear, _PLAIN_LINEAR)
    return with_slot(layer, fold.norm, norm)

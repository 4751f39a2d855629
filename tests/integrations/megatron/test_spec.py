from dataclasses import replace
from unittest import mock

import pytest
import torch
from megatron.core.extensions import transformer_engine_spec_provider as spec_provider
from megatron.core.extensions.transformer_engine import (
    TEColumnParallelLinear,
    TELayerNormColumnParallelLinear,
)
from megatron.core.models.gpt import gpt_layer_specs as specs
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.router import InferenceTopKRouter, TopKRouter
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import MLATransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

from pytriton_ops.integrations.megatron import FusedLossRouter, MegatronRMSNorm, convert_spec, patch
from pytriton_ops.integrations.megatron.spec_tree import slot_at, with_slot
from tests.integrations.megatron.support import (
    MOE_AND_MTP,
    VOCAB,
    randomized,
    tiny_config,
    tiny_gpt,
    token_losses,
)
from tests.support.accuracy import relative_rms_error
from tests.support.device import record

TOLERANCE = 128 * torch.finfo(torch.float32).eps  # as in the layout matrix
WITH_TE = {"transformer_impl": "transformer_engine"}


def local_layer(**options):
    return specs.get_gpt_layer_local_spec(normalization="RMSNorm", **options)


def te_layer(**options):
    """Megatron can describe TE's modules without TE; it only cannot build them."""
    # It takes a missing TE for an old one, and would then pick Apex's q and k norms.
    with mock.patch.object(spec_provider, "is_te_min_version", lambda version: True):
        return specs.get_gpt_layer_with_transformer_engine_spec(moe_grouped_gemm=False, **options)


def count(model, kind):
    return sum(type(module) is kind for module in model.modules())


def assert_trains_alike(ours, stock):
    with patch(), record() as activity:
        token_losses(ours).mean().backward()
    token_losses(stock).mean().backward()
    assert any("rms_norm" in name for name in activity.kernel_names)
    for (name, parameter), theirs in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert relative_rms_error(parameter.grad, theirs.grad) < TOLERANCE, name
    return activity.kernel_names


def test_every_norm_and_router_of_a_gpt_model_is_replaced(one_rank):
    config = tiny_config(**MOE_AND_MTP)
    stock, ours = tiny_gpt(config), tiny_gpt(config, {})
    assert count(ours, MegatronRMSNorm) == count(stock, torch.nn.RMSNorm) == 3 * 4 + 1 + 3
    assert count(ours, FusedLossRouter) == count(stock, TopKRouter) == 2
    assert list(ours.state_dict()) == list(stock.state_dict())


def test_hybrid_model(one_rank):
    config = tiny_config(
        num_moe_experts=4, moe_ffn_hidden_size=16, moe_aux_loss_coeff=0.5, mtp_num_layers=1
    )
    layer = local_layer(qk_layernorm=True, num_experts=4)

    def only(*slots):
        kept = {slot: slot_at(layer, slot) for slot in slots}
        return replace(layer, submodules=TransformerLayerSubmodules(**kept))

    mtp = specs.get_gpt_mtp_block_spec(config, layer, use_transformer_engine=False)
    submodules = HybridStackSubmodules(
        attention_layer=only("input_layernorm", "self_attention", "self_attn_bda"),
        moe_layer=only("pre_mlp_layernorm", "mlp", "mlp_bda"),
        mtp_block_spec=replace(hybrid_stack_spec.submodules.mtp_block_spec, submodules=mtp),
        final_norm=layer.submodules.input_layernorm,
    )
    stock = ModuleSpec(HybridStack, submodules=submodules)
    with patch():
        ours, stock = (
            randomized(HybridModel(config, spec, VOCAB, 16, hybrid_layer_pattern="*E/*E").cuda(), 0)
            for spec in (convert_spec(stock, config)[0], stock)
        )
    assert count(ours, MegatronRMSNorm) == count(stock, torch.nn.RMSNorm) > 0
    launched = " ".join(assert_trains_alike(ours, stock))
    assert "router" in launched and "mtp" in launched


def test_fused_residual_form_goes_before_attention_and_mlp_only(one_rank):
    ours = tiny_gpt(tiny_config(fused_residual_rmsnorm=True), {})
    fused = {
        name.rpartition(".")[2]
        for name, module in ours.named_modules()
        if getattr(module, "returns_residual", False)
    }
    assert fused == {"input_layernorm", "pre_mlp_layernorm"}
    assert_trains_alike(ours, tiny_gpt(tiny_config()))


def test_the_given_spec_is_unchanged_and_a_second_pass_finds_nothing():
    spec, config = local_layer(qk_layernorm=True, num_experts=4), tiny_config()
    before = repr(spec)
    converted, first = convert_spec(spec, config)
    again, second = convert_spec(converted, config)
    assert repr(spec) == before != repr(converted) == repr(again)
    assert len(first.replaced) == 5 and not second.replaced
    assert list(second.left) == ["the final norm"]


def test_folded_norms_are_left_and_reported():
    converted, report = convert_spec(te_layer(qk_layernorm=True), tiny_config(**WITH_TE))
    assert slot_at(converted, "self_attention.linear_qkv") is TELayerNormColumnParallelLinear
    assert slot_at(converted, "input_layernorm") is IdentityOp
    assert str(report).splitlines() == [
        "Replaced 2, left 3.",
        "  replaced self_attention.q_layernorm: was TENorm",
        "  replaced self_attention.k_layernorm: was TENorm",
        "  left self_attention.linear_qkv: folded into this linear layer; unfold=True replaces it",
        "  left mlp.linear_fc1: folded into this linear layer; unfold=True replaces it",
        "  left the final norm: a layer's spec has no slot for it; "
        "convert what get_gpt_decoder_block_spec returns",
        "the norms: never ran on our kernels",
        "  check: not checked",
    ]


def test_unfolding_renames_only_the_keys_of_folded_norms():
    stock = te_layer(num_experts=4)
    layer, _ = convert_spec(stock, tiny_config(**WITH_TE), unfold=True)
    assert slot_at(layer, "self_attention.linear_qkv") is TEColumnParallelLinear
    assert slot_at(layer, "sharded_state_dict_keys_map") == {
        **slot_at(stock, "sharded_state_dict_keys_map"),
        "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    }
    assert not slot_at(layer, "input_layernorm").params["extra_state"]
    assert slot_at(layer, "pre_mlp_layernorm").params["extra_state"]


def test_unfolding_the_hybrid_stack():
    stack, report = convert_spec(hybrid_stack_spec, tiny_config(**WITH_TE), unfold=True)
    for layer, keys in {
        "mamba_layer": {"norm.": "mixer.in_proj.layer_norm_"},
        "gdn_layer": {"input_layernorm.": "self_attention.in_proj.layer_norm_"},
        "mlp_layer": {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"},
    }.items():
        assert slot_at(stack, f"{layer}.sharded_state_dict_keys_map") == keys
    assert report.replaced["attention_layer.self_attention.q_layernorm"] == "TENorm"
    assert "LayerNorm" in report.left["dsa_layer.self_attention.core_attention.indexer.k_norm"]
    assert "no slot" in report.left["mla_fused_down_proj_layer.self_attention.linear_qkv_down_proj"]


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_latent_query_norm_stays_folded_if_megatron_would_sum_it_twice(sequence_parallel):
    config = tiny_config(
        MLATransformerConfig,
        tensor_model_parallel_size=2,
        sequence_parallel=sequence_parallel,
        **WITH_TE,
    )
    layer = te_layer(qk_layernorm=True, multi_latent_attention=True)
    _, report = convert_spec(layer, config, unfold=True)
    assert "self_attention.linear_kv_up_proj" in report.replaced
    assert ("self_attention.linear_q_up_proj" in report.replaced) == sequence_parallel
    assert ("self_attention.linear_q_up_proj" in report.left) != sequence_parallel


@pytest.mark.parametrize(
    ("spec", "fields", "path", "reason"),
    [
        (local_layer(), {"normalization": "LayerNorm"}, "input_layernorm", "is 'LayerNorm'"),
        (te_layer(), {"normalization": "LayerNorm"}, "mlp.linear_fc1", "is 'LayerNorm'"),
        (te_layer(), {"tp_comm_overlap": True}, "mlp.linear_fc1", "tp_comm_overlap"),
        (te_layer(), {"tp_comm_overlap": True}, "self_attention.linear_qkv", "tp_comm_overlap"),
        (te_layer(), {"batch_invariant_mode": True}, "mlp.linear_fc1", "batch_invariant_mode"),
        (local_layer(), {"batch_invariant_mode": True}, "input_layernorm", "batch_invariant_mode"),
        (
            hybrid_stack_spec,
            {"batch_invariant_mode": True},
            "kda_layer.self_attention.out_norm",
            "batch_invariant_mode",
        ),
        (local_layer(qk_l2_norm=True), {}, "self_attention.q_layernorm", "L2Norm is not"),
        (
            te_layer(qk_layernorm=True),
            {"fused_single_qkv_rope": True},
            "self_attention.k_layernorm",
            "fused_single_qkv_rope",
        ),
        (
            with_slot(local_layer(num_experts=4), "mlp.router", InferenceTopKRouter),
            {},
            "mlp.router",
            "InferenceTopKRouter is not",
        ),
    ],
)
def test_leaves_what_it_must_and_says_why(spec, fields, path, reason):
    config = tiny_config()
    vars(config).update(fields)  # some of these need TE to pass Megatron's own checks
    converted, report = convert_spec(spec, config, unfold=True)
    assert slot_at(converted, path) is slot_at(spec, path)
    assert reason in report.left[path]


def test_bad_arguments():
    with pytest.raises(TypeError, match="spec is of type list"):
        convert_spec([local_layer()], tiny_config())
    with pytest.raises(TypeError, match="config is of type dict"):
        convert_spec(local_layer(), {})
    with pytest.raises(ValueError, match="backend is 'hip'"):
        convert_spec(local_layer(), tiny_config(), backend="hip")

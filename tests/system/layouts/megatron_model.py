"""Builds one rank's part of the matrix's model, the way a user would."""

import re

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import TransformerConfig

from pytriton_ops.integrations.megatron import convert_spec
from tests.system.layouts import megatron_case as sizes
from tests.system.layouts.megatron_attention import GatheringAttention


def config_of(case):
    fields = {
        "num_layers": sizes.LAYERS,
        "hidden_size": sizes.HIDDEN,
        "ffn_hidden_size": sizes.FFN,
        "num_attention_heads": sizes.HEADS,
        "num_query_groups": sizes.KV_HEADS,
        "normalization": "RMSNorm",
        "layernorm_epsilon": sizes.EPS,
        "qk_layernorm": True,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "transformer_impl": "local",
        "perform_initialization": False,
        "params_dtype": case.dtype,
        "pipeline_dtype": case.dtype,
        "bf16": case.dtype == torch.bfloat16,
        "tensor_model_parallel_size": case.tp,
        "context_parallel_size": case.cp,
        "pipeline_model_parallel_size": case.pp,
        "expert_model_parallel_size": case.ep,
        "expert_tensor_parallel_size": case.expert_tp,
        "sequence_parallel": case.sp,
        "deallocate_pipeline_outputs": True,
        "variable_seq_lengths": case.dict_output,
        "moe_token_dispatcher_type": "alltoall",
        "calculate_per_token_loss": case.per_token,
        "finalize_model_grads_func": finalize_model_grads,
        "grad_scale_func": lambda loss: loss * case.grad_scale,
    }
    if case.has_moe:
        fields |= {
            "num_moe_experts": sizes.EXPERTS,
            "moe_ffn_hidden_size": sizes.FFN,
            "moe_layer_freq": list(case.moe_layers),
            "moe_router_topk": sizes.TOPK,
            "moe_router_load_balancing_type": list(case.balance),
            "moe_aux_loss_coeff": [sizes.BALANCE_COEFFS[kind] for kind in case.balance],
            "moe_z_loss_coeff": sizes.Z_COEFF,
        }
    if case.mtp:
        fields |= {"mtp_num_layers": case.mtp, "mtp_loss_scaling_factor": sizes.MTP_FACTOR}
    if case.moe_fault != 1:
        fields["moe_grad_scale_func"] = lambda: case.grad_scale * case.moe_fault
    if case.mtp_fault != 1:
        fields["mtp_grad_scale_func"] = lambda: case.grad_scale * case.mtp_fault
    return TransformerConfig(**fields | dict(case.config))


def build(case):
    config = config_of(case)
    block = get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    if case.cp > 1 or case.batch == "packed":
        for layer in block.layer_specs:
            layer.submodules.self_attention.submodules.core_attention = GatheringAttention
    mtp = get_gpt_mtp_block_spec(config, block, use_transformer_engine=False) if case.mtp else None
    reports = []
    if case.backend != "stock":
        options = {"backend": case.backend, "exact_weight_grad": case.exact}
        (block, mtp), reports = zip(
            *(convert_spec(spec, config, **options) for spec in (block, mtp)), strict=True
        )

    gpt = GPTModel(
        config,
        block,
        sizes.VOCAB,
        max_sequence_length=32,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        position_embedding_type="none",
        mtp_block_spec=mtp,
        share_embeddings_and_output_weights=case.tied,
    ).cuda()
    if case.into_main_grad and gpt.post_process:  # the other layers would need Apex for it
        gpt.output_layer.gradient_accumulation_fusion = True
    weights = sizes.initial_weights(case)
    with torch.no_grad():
        for place, parameter in placed_parameters(gpt, case).items():
            parameter.copy_(sizes.shard(weights, place))

    wrapped = Float16Module(config, gpt) if config.bf16 else gpt
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, **dict(case.ddp))
    model = DistributedDataParallel(config, ddp_config, wrapped)
    if ddp_config.overlap_grad_reduce:
        config.no_sync_func = model.no_sync
    return model, placed_parameters(gpt, case), reports


def placed_parameters(gpt, case):
    """This rank's parameters, by where they lie in the whole model."""
    first_of = {
        "decoder.layers.": parallel_state.get_pipeline_model_parallel_rank()
        * sizes.LAYERS
        // case.pp,
        "local_experts.": parallel_state.get_expert_model_parallel_rank()
        * sizes.EXPERTS
        // case.ep,
    }
    numbered = re.compile(r"(decoder\.layers\.|local_experts\.)(\d+)")
    placed = {}
    for name, parameter in gpt.named_parameters():
        if case.tied and case.mtp and name == "output_layer.weight":
            continue  # a last stage allocates it, but uses MTP's copy of the embedding
        name = name.replace(".transformer_layer.", ".mtp_model_layer.")  # as 0.16 names it
        name = numbered.sub(lambda match: f"{match[1]}{first_of[match[1]] + int(match[2])}", name)
        placed[
            sizes.Place(name, parameter.shape, parallel_state.get_tensor_model_parallel_rank())
        ] = parameter
    return placed

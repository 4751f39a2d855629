"""One step of a tiny MoE model with MTP in Megatron's TE spec, with CP and the per-token loss.

It is in fp32, so that a wrong scale of even the smallest loss shows in the gradients.
"""

from functools import partial

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.transformer_config import TransformerConfig

from tests.losses.reference import positions_of_rank
from tests.system.layouts.megatron_attention import GatheringAttention

RANKS, BATCH, LENGTH, VOCAB, WIDTH = 2, 2, 16, 32, 32


def start():
    parallel_state.initialize_model_parallel(
        context_parallel_size=RANKS, create_gloo_process_groups=False
    )
    model_parallel_cuda_manual_seed(0)
    torch.compiler.set_stance("force_eager")  # Megatron compiles its own fusions, for minutes


def build():
    config = TransformerConfig(
        num_layers=1,
        mtp_num_layers=1,
        hidden_size=WIDTH,
        num_attention_heads=2,
        kv_channels=WIDTH,
        qk_layernorm=True,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        attention_backend=AttnBackend.unfused,
        perform_initialization=False,
        num_moe_experts=4,
        moe_ffn_hidden_size=WIDTH,
        moe_token_dispatcher_type="alltoall",
        moe_router_load_balancing_type=["aux_loss", "seq_aux_loss"],
        moe_aux_loss_coeff=[0.3, 0.2],
        moe_z_loss_coeff=0.1,
        context_parallel_size=RANKS,
        calculate_per_token_loss=True,
        finalize_model_grads_func=finalize_model_grads,
    )
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=True)
    for layer in block.layer_specs:  # TE's attention has CP only in its fused kernels
        layer.submodules.self_attention.submodules.core_attention = GatheringAttention
    mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, block, use_transformer_engine=True)
    model = GPTModel(
        config, block, VOCAB, LENGTH, position_embedding_type="rope", mtp_block_spec=mtp
    ).cuda()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data.copy_(1 + 0.2 * noise if noise.dim() == 1 else noise / WIDTH**0.5)
    return DistributedDataParallel(config, DistributedDataParallelConfig(), model)


def forward(generator, _, model):
    text = torch.randint(VOCAB, (BATCH, LENGTH + 1), generator=generator)
    counted = torch.ones(BATCH, LENGTH)
    counted[0, :3], counted[1, 5:11] = 0, 0  # so the ranks have different numbers of tokens
    rank = parallel_state.get_context_parallel_rank()
    held = positions_of_rank([0, LENGTH], "zigzag", rank, RANKS)
    tokens, labels, mask = text[:, held].cuda(), text[:, held + 1].cuda(), counted[:, held].cuda()
    positions = held.repeat(BATCH, 1).cuda()

    def reduce(losses):
        total = (losses * mask).sum()
        return total, mask.sum().int(), total.detach().clone()

    return model(tokens, positions, None, labels=labels, loss_mask=mask.clone()), reduce


def step():
    """The loss and the gradients, as arrays: unpickling a tensor would import Megatron."""
    model = build()
    (loss,) = get_forward_backward_func()(
        forward_step_func=partial(forward, torch.Generator().manual_seed(0)),
        data_iterator=None,
        model=model,
        num_microbatches=1,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
    )
    found = {"the loss": loss} | {name: each.main_grad for name, each in model.named_parameters()}
    return {name: each.cpu().numpy() for name, each in found.items()}

"""A training script for Megatron's TE spec, which knows nothing of the patches.

Usage: script.py RESULTS CASE...
"""

import gc
import pickle
import sys
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from tests.integrations.megatron.support import layout, randomized, reset_globals
from tests.losses.reference import positions_of_rank
from tests.system.layouts.megatron_attention import GatheringAttention
from tests.system.te_training import cases, watching

LEARNING_RATE = 0.05
SIZES = cases.VOCAB, 2 * cases.TOKENS


def config_of(case):
    fields = {
        "num_layers": 1,
        "hidden_size": cases.WIDTH,
        "ffn_hidden_size": 2 * cases.WIDTH,
        "num_attention_heads": 2,
        "kv_channels": cases.WIDTH,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "attention_backend": AttnBackend.unfused,
        "bf16": True,
        "params_dtype": torch.bfloat16,
        "perform_initialization": False,
        "sequence_parallel": case.layout == "sp",
        "expert_tensor_parallel_size": 1,
        "moe_token_dispatcher_type": "alltoall",
        "finalize_model_grads_func": finalize_model_grads,
    }
    if case.precision != "bf16":
        fields |= {"fp8": "hybrid", "fp8_recipe": cases.RECIPES[case.precision]}
    fields |= cases.SHAPES[case.shape] | cases.LAYOUTS[case.layout]
    return (MLATransformerConfig if "q_lora_rank" in fields else TransformerConfig)(**fields)


def gpt_model(config):
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=True)
    if config.context_parallel_size > 1:  # TE's attention has this only in its fused kernels
        for layer in block.layer_specs:
            layer.submodules.self_attention.submodules.core_attention = GatheringAttention
    mtp = None
    if config.mtp_num_layers:
        mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, block, use_transformer_engine=True)
    return GPTModel(config, block, *SIZES, position_embedding_type="rope", mtp_block_spec=mtp)


def hybrid_model(config):
    return HybridModel(config, hybrid_stack_spec, *SIZES, hybrid_layer_pattern="*E/*E")


def build(case):
    config = config_of(case)
    gpt = (hybrid_model if case.shape == "hybrid" else gpt_model)(config)
    wrapped = Float16Module(config, randomized(gpt.cuda(), seed=0))
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    return gpt, DistributedDataParallel(config, ddp_config, wrapped)


def forward(text, _, model):
    ranks = parallel_state.get_context_parallel_world_size()
    rank = parallel_state.get_context_parallel_rank()
    held = positions_of_rank([0, text.shape[1] - 1], "zigzag", rank, ranks)
    tokens, labels = text[:, held].cuda(), text[:, held + 1].cuda()
    count = torch.tensor(len(held), dtype=torch.int, device="cuda")
    losses = model(tokens, held[None].cuda(), None, labels=labels)
    return losses, lambda losses: (losses.sum(), count, losses.detach().mean())


def train(case):
    """Returns the model, each step's loss, and the last step's gradients."""
    gpt, model = build(case)
    length = cases.TOKENS * torch.distributed.get_world_size()
    generator = torch.Generator().manual_seed(0)
    losses = []
    for _ in range(cases.STEPS):
        text = torch.randint(cases.VOCAB, (1, length + 1), generator=generator)
        model.zero_grad_buffer()
        (loss,) = get_forward_backward_func()(
            forward_step_func=partial(forward, text),
            data_iterator=None,
            model=model,
            num_microbatches=1,
            seq_length=length,
            micro_batch_size=1,
        )
        losses.append(loss.item())
        for parameter in gpt.parameters():
            parameter.data -= LEARNING_RATE * parameter.main_grad
    # As arrays, since unpickling a tensor from this process would import Megatron.
    gradients = {name: each.main_grad.cpu().numpy() for name, each in gpt.named_parameters()}
    return gpt, losses, gradients


def watched(case):
    with watching.watch() as seen:
        gpt, losses, gradients = train(case)
    FP8GlobalStateManager.reset()
    reset_globals()
    return watching.Result(losses, gradients, *watching.count_modules(gpt), **seen)


if __name__ == "__main__":
    gc.freeze()  # or the collection after each layout would go through all that was imported
    results = {}
    chosen = [cases.Case(*name.split("-")) for name in sys.argv[2:]]
    for name, group in groupby(chosen, lambda case: case.layout):  # each one starts many threads
        with layout(**cases.LAYOUTS[name], expert_tensor_parallel_size=1):
            results |= {str(case): watched(case) for case in group}
    Path(sys.argv[1]).write_bytes(pickle.dumps(results))

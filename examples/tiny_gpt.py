"""One step of a tiny Megatron-Core mixture of experts with an MTP head, on one rank.

It imports nothing of this package, so it stands for a training script that is left unchanged.

Run: PYTRITON_OPS_INSTALL=1 python -m examples.tiny_gpt
"""

import os
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig

VOCABULARY, TOKENS = 32, 16


def set_up() -> Any:
    """Starts the process groups, if they are not there yet, and returns the model's config."""
    if not torch.distributed.is_initialized():
        _start_one_rank()
    return TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        normalization="RMSNorm",
        num_moe_experts=4,
        moe_aux_loss_coeff=0.01,
        moe_z_loss_coeff=0.001,
        mtp_num_layers=1,
        add_bias_linear=False,
        transformer_impl="local",
    )


def make_specs(config: Any) -> tuple[Any, Any]:
    """The decoder block's and the MTP block's, without Transformer Engine."""
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, block, use_transformer_engine=False)
    return block, mtp


@torch.compiler.set_stance("force_eager")  # Megatron's own compiling would take most of the time
def step(config: Any, block: Any, mtp: Any) -> None:
    model = GPTModel(config, block, VOCABULARY, TOKENS, mtp_block_spec=mtp).cuda()
    text = torch.randint(VOCABULARY, (1, TOKENS + 1), device="cuda")
    positions = torch.arange(TOKENS, device="cuda")[None]
    loss = model(text[:, :-1], positions, None, labels=text[:, 1:]).mean()
    loss.backward()
    print(f"loss {loss.item():.3f}")


def _start_one_rank() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def main() -> None:
    config = set_up()
    step(config, *make_specs(config))


if __name__ == "__main__":
    main()

"""Recipes for `--module tests.stacks.torchtitan.tiny`: torchtitan 0.4's Qwen3, cut down.

They read random tokens, and use plain attention, since the simulator runs no FlashAttention.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torchtitan.components.data import TokenizedTrainingMicrobatch
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config import DebugConfig, ParallelismConfig, TrainingConfig
from torchtitan.models.common import CosSinRoPE, InnerAttention
from torchtitan.models.qwen3 import flavors
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

from tests.integrations.torchtitan.tokenizer import NoTokenizer

# CUDA graphs are captured in the third step.
DIM, HEADS, HEAD, LAYERS, VOCABULARY, TOKENS, STEPS = 32, 4, 8, 2, 64, 16, 3


class PlainAttention(InnerAttention):
    """Each microbatch is one document."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, *, scale, **_):
        q, k, v = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
        scores = (q @ k.transpose(1, 2) * scale).exp().tril()
        return (scores / scores.sum(-1, keepdim=True) @ v).transpose(0, 1)


class RandomTokens(BaseDataLoader):
    """Data-parallel ranks take documents in turn, so that every layout has the same batches."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_world_size, dp_rank, **_):
        tokens = torch.randint(VOCABULARY, (16, TOKENS + 1), generator=torch.manual_seed(0))
        self.documents = tokens[dp_rank::dp_world_size]

    def __iter__(self):
        for tokens in self.documents:
            yield TokenizedTrainingMicrobatch(
                input=tokens[:-1].clone(),
                labels=tokens[1:].clone(),
                positions=torch.arange(TOKENS),
                padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
                loss_token_counts=torch.tensor(TOKENS),
                routing_token_counts=torch.tensor([TOKENS]),
            )

    def state_dict(self):
        return {}

    def load_state_dict(self, state_dict):
        pass


def _model(parallelism):
    model = flavors.build_model_config(
        "debugmodel", parallelism=parallelism, seq_len=TOKENS, attn_backend="flex"
    )
    model.layers = flavors._build_qwen3_layers(
        n_layers=LAYERS,
        dim=DIM,
        n_heads=HEADS,
        n_kv_heads=HEADS,
        head_dim=HEAD,
        hidden_dim=2 * DIM,
        attn_backend="flex",
        rope=CosSinRoPE.Config(dim=HEAD, max_context_length=TOKENS),
        enable_sp=parallelism.enable_sequence_parallel,
    )
    for layer in model.layers:
        sharding = layer.attention.inner_attention.sharding_config
        layer.attention.inner_attention = PlainAttention.Config(sharding_config=sharding)
    model.dim, model.vocab_size, model.norm.normalized_shape = DIM, VOCABULARY, DIM
    model.tok_embeddings.num_embeddings, model.tok_embeddings.embedding_dim = VOCABULARY, DIM
    model.lm_head.in_features, model.lm_head.out_features = DIM, VOCABULARY
    model.enable_weight_tying = False  # which torchtitan's pipelines refuse
    model.local_compile_regions = []
    return model


def recipe(type_checked=False, captured=False, **degrees):
    parallelism = ParallelismConfig(**degrees)
    loss = CrossEntropyLoss.Config(global_vocab_size=VOCABULARY)
    optimizer = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=8e-4)])
    return Trainer.Config(
        model=_model(parallelism),
        parallelism=parallelism,
        loss=ChunkedLossWrapper.Config(loss_fn=loss, num_chunks=2),
        optim=Optim.Config(optimizer=optimizer, max_norm=1e9),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            num_tokens_per_train_step=2 * TOKENS,
            max_context_length=TOKENS,
            steps=STEPS,
            disable_cuda_graphs=not captured,
            mixed_precision_param="float32",
        ),
        debug=DebugConfig(seed=0, spmd_typechecking=type_checked),
        metrics=MetricsProcessor.Config(log_freq=1),
        dataloader=RandomTokens.Config(),
        tokenizer=NoTokenizer.Config(),
    )


captured = partial(recipe, captured=True)
tp_type_checked = partial(recipe, type_checked=True, tensor_parallel_degree=2)
tp_without_sp = partial(recipe, tensor_parallel_degree=2, enable_sequence_parallel=False)
tp_pp = partial(recipe, tensor_parallel_degree=2, pipeline_parallel_degree=2, num_pp_microbatches=2)

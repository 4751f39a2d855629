"""Configs for `--module tests.integrations.torchtitan.tiny`: torchtitan's debug models, cut down.

They read random tokens, and use plain attention in place of FlexAttention, which needs Inductor.
"""

from dataclasses import dataclass, replace

import torch
from torch.nn.attention import SDPBackend
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.models import llama3, qwen3
from torchtitan.models.common import CosSinRoPE
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.models.llama3.config_registry import llama3_debugmodel

from tests.integrations.torchtitan.tokenizer import NoTokenizer

DIM, HEADS, HEAD, LAYERS, VOCABULARY = 32, 2, 16, 2, 64


class PlainAttention(ScaledDotProductAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(ScaledDotProductAttention.Config):
        pass

    def __init__(self, config):
        super().__init__(config)
        self.sdpa_backends = [SDPBackend.MATH]


class RandomTokens(BaseDataLoader):
    """Data-parallel ranks take sequences in turn, so that every layout has the same batches."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_world_size, dp_rank, seq_len, local_batch_size, **_):
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(VOCABULARY, (64, seq_len + 1), generator=generator)
        self.batches = tokens[dp_rank::dp_world_size].split(local_batch_size)

    def __iter__(self):
        for tokens in self.batches:
            inputs, labels = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
            positions = torch.arange(inputs.shape[1]).repeat(len(inputs), 1)
            yield {"input": inputs, "positions": positions}, labels

    def state_dict(self):
        return {}

    def load_state_dict(self, state_dict):
        pass


def llama():
    spec = llama3.model_registry("debugmodel")
    rope = replace(spec.model.layers[0].attention.rope, dim=HEAD, max_seq_len=64)
    sizes = {"n_layers": LAYERS, "dim": DIM, "n_heads": HEADS, "hidden_dim": 2 * DIM}
    return _config(spec, llama3._build_llama3_layers(**sizes, rope=rope, attn_backend="flex"))


def qwen():
    """It also has q/k norms, which see different heads on tensor-parallel ranks."""
    layers = qwen3._build_qwen3_layers(
        n_layers=LAYERS,
        dim=DIM,
        n_heads=HEADS,
        n_kv_heads=HEADS,
        head_dim=HEAD,
        hidden_dim=2 * DIM,
        attn_backend="flex",
        rope=CosSinRoPE.Config(dim=HEAD, max_seq_len=64),
    )
    spec = qwen3.model_registry("debugmodel")
    spec.model.enable_weight_tying = False  # which torchtitan's pipelines refuse
    return _config(spec, layers)


def _config(spec, layers):
    model = spec.model
    model.dim, model.vocab_size, model.layers = DIM, VOCABULARY, layers
    model.tok_embeddings.num_embeddings, model.tok_embeddings.embedding_dim = VOCABULARY, DIM
    model.lm_head.in_features, model.lm_head.out_features = DIM, VOCABULARY
    model.norm.normalized_shape = DIM
    for layer in layers:
        layer.attention.inner_attention = PlainAttention.Config()

    config = llama3_debugmodel()
    config.model_spec, config.loss.loss_fn.global_vocab_size = spec, VOCABULARY
    config.loss.num_chunks = 2
    config.dataloader, config.tokenizer = RandomTokens.Config(), NoTokenizer.Config()
    return config

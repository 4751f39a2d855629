"""One row of the Megatron layout matrix, and the weights and batch that all rows share."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

VOCAB, HIDDEN, FFN, LAYERS = 32, 32, 16, 2
HEADS, KV_HEADS, HEAD_DIM = 4, 2, 8
EXPERTS, TOPK = 4, 2
MICROBATCHES = 4  # in the global batch
EPS = 1e-5
LEARNING_RATE = 0.05

# Far larger than in practice, so that a wrong scale shows in every gradient.
BALANCE_COEFFS = {"aux_loss": 0.7, "seq_aux_loss": 0.4, "global_aux_loss": 0.9}
Z_COEFF, MTP_FACTOR = 0.05, 0.6


@dataclass(frozen=True)
class Case:
    """Ranks that the other axes leave over are data-parallel."""

    name: str
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1
    sp: bool = False

    moe_layers: tuple[int, ...] = (0,) * LAYERS
    balance: tuple[str, ...] = tuple(BALANCE_COEFFS)
    mtp: int = 0
    dtype: torch.dtype = torch.float32

    batch: str = "even"  # or "masked", "padded", "uneven", "ragged" or "packed"; see `microbatch`
    per_token: bool = False
    grad_scale: float = 1.0
    steps: int = 1

    backend: str = "cuda"  # or "triton", or "stock" for Megatron's own modules
    cross_entropy: str | None = None  # "logits" or "linear"
    tied: bool = False  # the output layer has the embedding's weight
    into_main_grad: bool = False  # the output layer's gradient_accumulation_fusion
    exact: bool = False
    dict_output: bool = False
    config: tuple = ()  # more (field, value) pairs for TransformerConfig
    ddp: tuple = ()  # and for DistributedDataParallelConfig

    # Deliberate faults: what the MoE or the MTP loss scale is multiplied by.
    moe_fault: float = 1.0
    mtp_fault: float = 1.0

    @property
    def has_moe(self):
        return any(self.moe_layers)

    @property
    def expert_tp(self):
        """Experts split both ways need an all-gather of unequal parts, which gloo lacks."""
        return self.tp if self.ep == 1 else 1

    @property
    def zero_centered(self):
        return dict(self.config).get("layernorm_zero_centered_gamma", False)

    def data_parallel_size(self, world_size):
        return world_size // (self.tp * self.cp * self.pp)


class Microbatch(NamedTuple):
    tokens: torch.Tensor  # [b, s]
    labels: torch.Tensor
    loss_mask: torch.Tensor
    padding: torch.Tensor | None  # True for padding
    boundaries: list[int]  # of the documents in each row

    @property
    def documents(self):
        return torch.bucketize(
            torch.arange(self.tokens.shape[1]), torch.tensor(self.boundaries[1:]), right=True
        )


def microbatch(kind, index):
    """Data-parallel rank r of n takes microbatches r, r + n, and so on."""
    rows = 1 if kind == "packed" else 2
    length = (16, 8, 24, 32)[index] if kind == "ragged" else 32 if kind == "packed" else 16
    generator = torch.Generator().manual_seed(index)
    text = torch.randint(VOCAB, (rows, length + 1), generator=generator)
    tokens, labels = text[:, :-1], text[:, 1:]
    if kind == "even":
        return Microbatch(tokens, labels, torch.ones(rows, length), None, [0, length])

    position = torch.arange(length)
    if kind in ("masked", "padded"):  # the ranks' counts differ, and those of the sequences do not
        padding = (position >= 11).repeat(rows, 1)
        mask = (~padding & (torch.rand(rows, length, generator=generator) > 0.25)).float()
        return Microbatch(tokens, labels, mask, padding if kind == "padded" else None, [0, length])
    if kind == "packed":
        boundaries = ([0, 4, 16, 32], [0, 32], [0, 12, 20, 24, 32], [0, 28, 32])[index]
        padding = torch.isin(position, torch.tensor(boundaries) - 1)[None]
    else:
        # With two context-parallel ranks, the second has no token of microbatch 1, and no rank
        # has one of microbatch 2 unless the batch is ragged.
        boundaries = [0, length]
        real = ([16, 7], [2, 0], [0, 0] if kind == "uneven" else [24, 9], [11, 13])[index]
        padding = position >= torch.tensor(real)[:, None]
    is_prompt = torch.rand(rows, length, generator=generator) < 0.25
    return Microbatch(tokens, labels, (~padding & ~is_prompt).float(), padding, boundaries)


def initial_weights(case):
    """Whole tensors under Megatron's names, holding values that the case's dtype can."""
    shapes = {
        "embedding.word_embeddings": (VOCAB, HIDDEN),
        "output_layer": (VOCAB, HIDDEN),
        "decoder.final_layernorm": (HIDDEN,),
    }
    if case.tied:
        del shapes["output_layer"]
    for layer, is_moe in enumerate(case.moe_layers):
        shapes |= _layer_shapes(f"decoder.layers.{layer}", is_moe)
    for depth in range(case.mtp):
        prefix = f"mtp.layers.{depth}"
        shapes |= {f"{prefix}.{name}": (HIDDEN,) for name in ("enorm", "hnorm", "final_layernorm")}
        shapes[f"{prefix}.eh_proj"] = (HIDDEN, 2 * HIDDEN)
        shapes |= _layer_shapes(f"{prefix}.mtp_model_layer", case.moe_layers[-1])

    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) == 1:
            weights[f"{name}.weight"] = (not case.zero_centered) + 0.2 * noise
        else:
            weights[f"{name}.weight"] = noise / shape[1] ** 0.5
    return {name: weight.to(case.dtype) for name, weight in weights.items()}


def _layer_shapes(prefix, is_moe):
    shapes = {
        "input_layernorm": (HIDDEN,),
        "self_attention.linear_qkv": ((HEADS + 2 * KV_HEADS) * HEAD_DIM, HIDDEN),
        "self_attention.q_layernorm": (HEAD_DIM,),
        "self_attention.k_layernorm": (HEAD_DIM,),
        "self_attention.linear_proj": (HIDDEN, HEADS * HEAD_DIM),
        "pre_mlp_layernorm": (HIDDEN,),
    }
    if is_moe:
        shapes["mlp.router"] = (EXPERTS, HIDDEN)
    for mlp in [f"mlp.experts.local_experts.{e}" for e in range(EXPERTS)] if is_moe else ["mlp"]:
        shapes |= {f"{mlp}.linear_fc1": (FFN, HIDDEN), f"{mlp}.linear_fc2": (HIDDEN, FFN)}
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


class Place(NamedTuple):
    name: str  # in the whole model
    shape: torch.Size  # of this rank's part
    tp_rank: int


def shard(tensors, place):
    tensor = tensors[place.name]
    for dim, size in enumerate(place.shape):
        if size != tensor.shape[dim]:
            tensor = tensor.narrow(dim, place.tp_rank * size, size)
    return tensor

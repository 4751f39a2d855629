"""The dimensions of real models, as their published configurations give them."""

from typing import NamedTuple, get_args

from pytriton_ops.norm.quantized.problem import Scaling

TOKENS = 131_072  # of a full shape


class Router(NamedTuple):
    experts: int
    topk: int
    score_function: str = "softmax"


class GatedNorm(NamedTuple):
    heads: int  # which share the weight
    groups: int  # which each have a part of it
    group_size: int
    gate_first: bool


class Model(NamedTuple):
    hidden: int
    heads: int
    head_size: int
    vocabulary: int
    latents: tuple[int, ...] = ()  # of the queries and of the keys and values, each with a norm
    gated_norm: GatedNorm | None = None
    router: Router | None = None
    mtp_depth: int | None = None


MODELS = {
    "Llama 3 8B": Model(4096, 32, 128, 128_256),
    "Llama 3 405B": Model(16384, 128, 128, 128_256),
    "Qwen3 0.6B": Model(1024, 16, 128, 151_936),
    "Qwen3 235B": Model(4096, 64, 128, 151_936, router=Router(128, 8)),
    "Qwen3.5 397B": Model(
        4096, 32, 256, 248_320, (), GatedNorm(64, 1, 128, False), Router(512, 10), mtp_depth=1
    ),
    "Gemma 3 1B": Model(1152, 4, 256, 262_144),
    "Gemma 3 27B": Model(5376, 32, 128, 262_208),
    "gpt-oss 20B": Model(2880, 64, 64, 201_088, router=Router(32, 4)),
    "gpt-oss 120B": Model(2880, 64, 64, 201_088, router=Router(128, 4)),
    "DeepSeek-V3": Model(
        7168, 128, 128, 129_280, (1536, 512), router=Router(256, 8, "sigmoid"), mtp_depth=1
    ),
    "Kimi K2": Model(7168, 64, 128, 163_840, (1536, 512), router=Router(384, 8, "sigmoid")),
    "Nemotron-H 8B": Model(4096, 32, 128, 131_072, gated_norm=GatedNorm(1, 8, 1024, True)),
}


def distinct(field):
    return sorted({getattr(model, field) for model in MODELS.values()} - {None})


HIDDEN_SIZES = distinct("hidden")
PROJECTED_WIDTHS = sorted({*HIDDEN_SIZES, *sum(distinct("latents"), ())})  # a linear layer follows
NORM_WIDTHS = sorted({*PROJECTED_WIDTHS, *distinct("head_size")})


def scaling_for(width):
    """Each FP8 recipe compiles kernels of its own, so the widths take turns."""
    scalings = get_args(Scaling)
    return scalings[PROJECTED_WIDTHS.index(width) % len(scalings)]

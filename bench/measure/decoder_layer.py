"""What a decoder layer costs, with and without the swap."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import gpusim
from bench.measure.counted import operator_traffic
from bench.providers.pytorch import compile_arguments
from pytriton_ops.integrations.transformers import patch

SIZES = {  # of Qwen3 0.6B
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
VARIANTS: dict[str, dict[str, Any] | None] = {
    "unmodified": None,
    "patch(model)": {},
    'patch(model, backend="cuda")': {"backend": "cuda"},
}
_TIMED_STEPS, _SAMPLES = 20, 5

Step = Callable[[], tuple[torch.Tensor, ...]]


def layer_step(variant: str, is_compiled: bool, tokens: int, sizes: dict[str, int]) -> Step:
    """Forward and backward of one layer in bf16. It returns the output and every gradient."""
    import transformers

    torch.manual_seed(0)
    config = transformers.Qwen3Config(num_hidden_layers=1, vocab_size=8, **sizes)
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).cuda().train()
    if (options := VARIANTS[variant]) is not None:
        patch(model, **options)
    x, dy = torch.randn(2, 1, tokens, config.hidden_size, dtype=torch.bfloat16).cuda().unbind()
    angles = model.rotary_emb(x, torch.arange(tokens, device="cuda")[None])
    layer = model.layers[0]
    leaves = [x.requires_grad_(), *layer.parameters()]
    if is_compiled:
        torch.compiler.reset()
        layer = torch.compile(layer, **compile_arguments("default"))

    def step() -> tuple[torch.Tensor, ...]:
        y = layer(x, position_embeddings=angles)
        return y, *torch.autograd.grad(y, leaves, dy)

    return step


def count(step: Step) -> tuple[int, int]:
    """Launches and bytes. Each of torch's own operators counts as one launch."""
    step()  # the compiler runs operators of its own
    with gpusim.record() as record, operator_traffic() as operators:
        step()
    moved = sum(launch.bytes_read + launch.bytes_written for launch in record.launches)
    return len(record.launches) + len(operators), moved + sum(operators)


def milliseconds(step: Step) -> float:
    """Wall time, since in eager mode the host's share is part of what the swap changes."""
    samples = []
    for _ in range(1 + _SAMPLES):  # the first compiles
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_TIMED_STEPS):
            step()
        torch.cuda.synchronize()
        samples.append(1e3 * (time.perf_counter() - start) / _TIMED_STEPS)
    return statistics.median(samples[1:])


def _cell(step: Step) -> str:
    if not gpusim.is_active():
        return f"{milliseconds(step):.3f} ms"
    launches, moved = count(step)
    return f"{launches} launches, {moved / 1e6:.1f} MB"


def table(tokens: int) -> Iterator[str]:
    how = "counted" if gpusim.is_active() else "timed"
    yield f"A Qwen3 0.6B layer, {tokens} tokens, {how} on {torch.cuda.get_device_name()}.\n"
    yield "| Forward and backward | Eager | Compiled |\n|---|---|---|"
    for variant in VARIANTS:
        cells = [_cell(layer_step(variant, mode, tokens, SIZES)) for mode in (False, True)]
        yield f"| {variant} | {' | '.join(cells)} |"

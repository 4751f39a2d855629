"""Runs a pretrained model forward and backward, as it is and then through each kernel backend."""

import copy
from typing import Any

import torch
from torch import Tensor

from examples.demo_parts.accuracy import KERNEL_BACKENDS, Sample, relative_error, sampling_norms
from examples.demo_parts.text import TEXT
from pytriton_ops import replace_rmsnorm

TOKENS = 64


def run(name: str) -> list[Sample]:
    """Prints the losses, and returns what the model's norms see."""
    original, tokens = _load(name)
    original_loss, original_gradients = _loss_and_gradients(copy.deepcopy(original), tokens)
    rows = [f"{'unmodified':<12}{original_loss:>10.6f}"]
    for backend in KERNEL_BACKENDS:
        model = copy.deepcopy(original)
        report = replace_rmsnorm(model, backend=backend)
        if not report.replaced:
            raise SystemExit(f"{name} has no norm to compare. {report}")
        with sampling_norms(model) as samples:
            loss, gradients = _loss_and_gradients(model, tokens)
        worst = max(map(relative_error, gradients, original_gradients))
        rows.append(f"{backend:<12}{loss:>10.6f}{worst:>12.1e}")

    print(report)
    print(f"\n{name} in float32 on {tokens.numel()} tokens: the loss, and the largest relative RMS")
    print("difference of any parameter's gradient from the unmodified model's")
    print("\n".join(rows), flush=True)
    return samples


def _load(name: str) -> tuple[Any, Tensor]:
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {name} as a causal language model: {error}") from error
    tokens = tokenizer(TEXT, return_tensors="pt", truncation=True, max_length=TOKENS)
    return model.cuda(), tokens.input_ids.cuda()


def _loss_and_gradients(model: Any, tokens: Tensor) -> tuple[float, list[Tensor]]:
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.item(), [p.grad for p in model.parameters() if p.grad is not None]

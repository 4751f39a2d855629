"""Trains the same model on the same text, once as it is and once through each backend."""

import copy

import torch
from torch import Tensor

from examples.demo_parts.accuracy import Sample, sampling_norms
from examples.demo_parts.text import TEXT
from examples.demo_parts.transformer import CONTEXT, Transformer
from pytriton_ops import replace_rmsnorm

BATCH = 8


def run(steps: int) -> list[Sample]:
    """Prints the losses, and returns what the norms of a trained model see."""
    torch.manual_seed(0)
    original = Transformer().cuda()
    models = {"nn.RMSNorm": original}
    for backend in ("cuda", "triton", "torch"):
        models[backend] = copy.deepcopy(original)
        report = replace_rmsnorm(models[backend], backend=backend)
    print(report)

    text = torch.tensor(list(TEXT.encode()))
    optimizers = [torch.optim.AdamW(model.parameters(), lr=3e-3) for model in models.values()]
    print("\nTraining loss, with torch's own norm and then with each backend")
    print("step" + "".join(f"{name:>12}" for name in models))
    for step in range(1, steps + 1):
        batch = _random_batch(text)
        losses = []
        for model, optimizer in zip(models.values(), optimizers, strict=True):
            loss = model(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        if step in (1, steps) or step % max(steps // 5, 1) == 0:
            print(f"{step:>4}" + "".join(f"{loss:>12.5f}" for loss in losses), flush=True)

    with sampling_norms(models["cuda"]) as samples:
        models["cuda"](_random_batch(text)).backward()
    return samples


def _random_batch(text: Tensor) -> Tensor:
    windows = text.unfold(0, CONTEXT + 1, 1)
    return windows[torch.randint(len(windows), (BATCH,))].cuda()

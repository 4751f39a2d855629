"""Trains a tiny mixture of experts with a multi-token prediction head, on packed documents.

Each document counts up from a random start, so every later token can be predicted. The router
starts out favouring one expert, and the balance loss evens it out.

Run: python -m examples.moe_mtp [--steps N] [--backend cuda|triton|torch]
"""

import argparse
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pytriton_ops as ops

VOCABULARY, HIDDEN, EXPERTS, TOPK, DEPTH, MICROBATCHES = 32, 32, 8, 2, 2, 2
BOUNDARIES = [0, 24, 40, 64]  # three documents in one row
PADDING = 3  # at the end of each


class Batch(NamedTuple):
    tokens: Tensor  # [1, s]
    labels: Tensor
    valid: Tensor
    cu_seqlens: Tensor


class Report(NamedTuple):
    main: float
    mtp: list[float]
    balance: float  # 1 when the experts are evenly used


class Experts(nn.Module):
    """Every expert sees every token here, for brevity; the gate keeps each token's top k."""

    def __init__(self, scale: ops.LossScale, backend: str | None) -> None:
        super().__init__()
        self.router = nn.Linear(HIDDEN, EXPERTS)
        self.router.bias.data[0] = 3.0
        self.experts = nn.Linear(HIDDEN, EXPERTS * HIDDEN)
        self.scale, self.backend = scale, backend

    def forward(self, hidden: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.router(hidden)
        best = logits.topk(TOPK)
        gate = torch.zeros_like(logits).scatter(-1, best.indices, best.values.softmax(-1))
        outputs = F.gelu(self.experts(hidden)).unflatten(-1, (EXPERTS, HIDDEN))
        hidden = hidden + (gate[..., None] * outputs).sum(-2)

        # The layer's losses ride on its output, so no caller has to collect and add them.
        aux, z, _ = ops.router_losses(
            logits, TOPK, aux_coeff=1.0, z_coeff=1e-3, valid=valid, backend=self.backend
        )
        return ops.attach_loss(hidden, 0.1 * aux + z, self.scale), aux.detach()


class Model(nn.Module):
    def __init__(self, device: str, backend: str | None) -> None:
        super().__init__()
        self.moe_scale, self.mtp_scale = ops.LossScale("moe", device), ops.LossScale("mtp", device)
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.experts = Experts(self.moe_scale, backend)
        self.mtp_layers = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(DEPTH))
        self.head = nn.Linear(HIDDEN, VOCABULARY, bias=False)
        self.backend = backend
        self.to(device)

    def token_losses(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """No depth keeps its logits. `ops.cross_entropy` would, and would spare a product."""
        return ops.linear_cross_entropy(hidden, self.head.weight, labels, backend=self.backend)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        hidden, balance = self.experts(self.embedding(batch.tokens), batch.valid)

        targets = ops.mtp_targets(
            batch.labels, batch.valid, DEPTH, cu_seqlens=batch.cu_seqlens, backend=self.backend
        )
        ahead, losses = hidden, []
        for layer, labels in zip(self.mtp_layers, targets.labels, strict=True):
            ahead = layer(ahead)
            losses.append(self.token_losses(ahead, labels))
        mtp = ops.mtp_loss(losses, targets, factor=0.3, backend=self.backend)
        hidden = ops.attach_loss(hidden, mtp.loss, self.mtp_scale)

        main = self.token_losses(hidden, batch.labels).where(batch.valid, 0).sum()
        return main / targets.main_count, mtp.per_depth, balance


def random_batch(device: str) -> Batch:
    cu_seqlens, position = torch.tensor(BOUNDARIES), torch.arange(BOUNDARIES[-1])
    document = ops.sequence_ids_from_cu_seqlens(cu_seqlens, len(position))
    tokens = (position + torch.randint(VOCABULARY, (len(BOUNDARIES),))[document]) % VOCABULARY
    valid = position < cu_seqlens[document + 1] - PADDING
    rows = tokens[None], (tokens[None] + 1) % VOCABULARY, valid[None]
    return Batch(*(tensor.to(device) for tensor in (*rows, cu_seqlens)))


def train(steps: int, device: str, backend: str | None = None) -> list[Report]:
    torch.manual_seed(0)
    model = Model(device, backend)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for scale in model.moe_scale, model.mtp_scale:
        scale.update(num_microbatches=MICROBATCHES)

    reports = []
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(MICROBATCHES):
            main, per_depth, balance = model(random_batch(device))
            (main / MICROBATCHES).backward()
        optimizer.step()
        reports.append(Report(main.item(), per_depth.tolist(), balance.item()))
    return reports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--backend", choices=["cuda", "triton", "torch"])
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"Training on {device}\nstep   main  balance  MTP by depth")
    for step, report in enumerate(train(arguments.steps, device, arguments.backend), start=1):
        if step == 1 or step % 5 == 0:
            mtp = "  ".join(f"{loss:.3f}" for loss in report.mtp)
            print(f"{step:4}  {report.main:.3f}    {report.balance:.3f}  {mtp}")


if __name__ == "__main__":
    main()

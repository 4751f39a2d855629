"""One row of the plain-torch layout matrix, and the batches that it trains on."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import torch

VOCABULARY = 32


class Microbatch(NamedTuple):
    tokens: torch.Tensor
    labels: torch.Tensor
    mask: torch.Tensor


@dataclass(frozen=True)
class Case:
    dp: int = 1  # FSDP2 shards the parameters over dp * cp ranks
    pp: int = 1
    cp: int = 1
    layers: int = 2
    microbatches: int = 2
    steps: int = 1
    precision: str = "fp32"  # "bf16", or "mixed": fp32 parameters that are gathered as bf16
    checkpointing: str | None = None  # "non-reentrant", or "reentrant" without a pipeline
    deterministic: bool = False
    schedule: str = "1F1B"
    schedule_averages: bool = False  # the pipeline, not the loss, divides by the microbatches
    data: str = "even"  # "masked" has uneven masks; "ragged" also uneven and changing shapes
    exact: bool = False
    backend: str = "cuda"
    optimizer: str = "SGD"
    learning_rate: float = 0.01
    mistake: str | None = None  # a scale that is wrong on purpose

    @property
    def ranks(self):
        return self.dp * self.pp * self.cp

    @property
    def per_token(self):
        return self.data != "even"

    @property
    def compute_dtype(self):
        return torch.float32 if self.precision == "fp32" else torch.bfloat16

    def __str__(self):
        changed = [
            field.name for field in fields(self) if getattr(self, field.name) != field.default
        ]
        return " ".join(f"{name}={getattr(self, name)}" for name in changed)

    def new_optimizer(self, parameters):
        return getattr(torch.optim, self.optimizer)(parameters, lr=self.learning_rate)

    def batch(self, step):
        """The global batch: for each data-parallel rank, its microbatches of whole sequences."""
        generator = torch.Generator().manual_seed(step)
        return [
            [self._microbatch(generator, step, rank, index) for index in range(self.microbatches)]
            for rank in range(self.dp)
        ]

    def _microbatch(self, generator, step, rank, index):
        shape = (2, 16)
        if self.data == "ragged":  # in every step, one rank has no sequences at all
            turn = (rank + step) % self.dp
            shape = (turn and turn + index, 4 * (1 + (step + 2 * rank) % 5))
        tokens = torch.randint(VOCABULARY, shape, generator=generator)
        # Every label can be learnt from the token, up to a choice between two.
        labels = (5 * tokens + torch.randint(2, shape, generator=generator)) % VOCABULARY
        mask = torch.ones(shape, dtype=torch.bool)
        if self.per_token:
            mask = torch.rand(shape, generator=generator) < 0.9 - 0.15 * index
        if self.data == "masked" and index == 0:  # the second zigzag rank has no valid token
            mask[:, 4:12] = False
        return Microbatch(tokens, labels, mask)

"""The balance loss's arguments, their checks, and the results that follow from them.

The loss is factor / T² * sum(probs * counts), where T is `tokens`, times `total` if that is given.
"""

from dataclasses import dataclass

import torch

from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import FLOATS, INDICES, check_info, check_scalar
from pytriton_ops.runtime.floats import Float
from pytriton_ops.runtime.problem import (
    Integer,
    Number,
    Problem,
    TensorInfo,
    TensorSpec,
    float64_among,
)


class BalanceProblem(Problem):
    counts: TensorInfo
    total: TensorInfo | None
    tokens: Integer
    factor: Number
    backend: Backend | None

    @property
    def device(self) -> torch.device:
        return self.counts.device

    def why_unsupported(self) -> str | None:
        return float64_among(*[like and like.dtype for like in self.results()])


@dataclass(frozen=True)
class ForwardProblem(BalanceProblem):
    probs: TensorInfo  # [rows, columns]
    counts: TensorInfo
    total: TensorInfo | None
    tokens: Integer
    factor: Number
    backend: Backend | None

    def check(self) -> None:
        check_info(self.probs, FLOATS)
        check_info(self.counts, INDICES + FLOATS, self.probs.device, self.probs.shape[1:])
        check_scalar(self.total, self.device)

    def results(self) -> tuple[TensorSpec]:
        return (TensorSpec((), self.probs.dtype),)


@dataclass(frozen=True)
class BackwardProblem(BalanceProblem):
    loss_grad: TensorInfo
    counts: TensorInfo
    total: TensorInfo | None
    rows: int
    tokens: Integer
    factor: Number
    backend: Backend | None

    def check(self) -> None:
        check_info(self.loss_grad, FLOATS, self.device, ())
        check_scalar(self.total, self.device)

    def results(self) -> tuple[TensorSpec]:
        return (TensorSpec((self.rows, *self.counts.shape), self.loss_grad.dtype),)


def per_tokens_squared(factor: Float, tokens: int) -> Float:
    return factor / tokens / tokens if tokens else factor - factor  # a 0 of its own kind

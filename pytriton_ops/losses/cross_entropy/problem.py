"""The cross entropy's arguments, their checks, and the results that follow from them.

The forward gives the losses, the statistics that the backward needs, and the argmax and the entropy
if they are asked for. With z for the logits as the loss sees them, a row's statistics are a shift,
which is its largest z, the sum of exp(z - shift) and, for the entropy, the expected z - shift.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import FLOATS, INDICES, check_info, check_integer
from pytriton_ops.runtime.problem import (
    Number,
    Problem,
    TensorInfo,
    TensorSpec,
    arithmetic_dtype,
    float64_among,
)

_MOST_CLASSES = _MOST_ROWS = 2**30  # the kernels count both in 32 bits, and only offsets in 64

OFF: Any = 0.0  # for no `logit_scale` or no `softcap`, since a plan can tell only 0 apart


class Options(NamedTuple):
    ignore_index: int
    vocab_start: int  # the first class that this rank holds
    vocab_size: int  # over all ranks, without padding
    backend: Backend | None
    return_entropy: bool = False


class Merging(NamedTuple):
    """How the forward turns the slices' summaries into losses. The backward needs none of it."""

    group_name: str | None
    allow_unknown_labels: bool = False


class CrossEntropyProblem(Problem):
    labels: TensorInfo
    label_smoothing: Number
    z_coeff: Number
    logit_scale: Number
    softcap: Number
    options: Options

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """That of the logits."""

    @property
    @abstractmethod
    def width(self) -> int:
        """How many columns of logits this rank has."""

    @property
    def classes(self) -> int:
        """How many of those are not padding."""
        return max(0, min(self.width, self.options.vocab_size - self.options.vocab_start))

    @property
    def rows(self) -> int:
        return self.labels.elements

    @property
    def smooths(self) -> bool:
        return not self.label_smoothing.is_zero

    @property
    def device(self) -> torch.device:
        return self.labels.device

    @property
    def requested_backend(self) -> str | None:
        return self.options.backend

    def why_unsupported(self) -> str | None:
        if max(self.width, self.options.vocab_size) > _MOST_CLASSES or self.rows > _MOST_ROWS:
            return f"its kernels take at most {_MOST_CLASSES} classes and {_MOST_ROWS} rows"
        return float64_among(self.dtype)

    def _check_with(self, by_token: TensorInfo) -> None:
        check_info(by_token, FLOATS)
        check_info(self.labels, INDICES, by_token.device, by_token.shape[:-1])
        check_integer("vocab_start", self.options.vocab_start, 0)
        check_integer("vocab_size", self.options.vocab_size, 1)

    def _check_backward(
        self, loss_grad: TensorInfo, entropy_grad: TensorInfo | None, statistics: TensorInfo
    ) -> None:
        losses, expected = self._token_spec(), self._statistics_spec()
        for info, spec in (loss_grad, losses), (entropy_grad, losses), (statistics, expected):
            check_info(info, [spec.dtype], self.device, spec.shape)
        if entropy_grad and not self.options.return_entropy:
            raise ValueError("entropy_grad is given but return_entropy is False; expected None")

    def _token_spec(self) -> TensorSpec:
        return TensorSpec(self.labels.shape, arithmetic_dtype(self.dtype))

    def _statistics_spec(self) -> TensorSpec:
        count = 3 if self.options.return_entropy else 2
        return self._token_spec()._replace(shape=(count, *self.labels.shape))

    def _forward_results(self, with_argmax: bool) -> tuple[TensorSpec | None, ...]:
        losses = self._token_spec()
        argmax = losses._replace(dtype=torch.int64) if with_argmax else None
        entropy = losses if self.options.return_entropy else None
        return losses, self._statistics_spec(), argmax, entropy


class LogitsProblem(CrossEntropyProblem):
    logits: TensorInfo

    @property
    def dtype(self) -> torch.dtype:
        return self.logits.dtype

    @property
    def width(self) -> int:
        return self.logits.shape[-1]

    def check(self) -> None:
        self._check_with(self.logits)


@dataclass(frozen=True, kw_only=True)
class ForwardProblem(LogitsProblem):
    logits: TensorInfo
    labels: TensorInfo
    label_smoothing: Number
    z_coeff: Number
    logit_scale: Number = OFF
    softcap: Number = OFF
    options: Options
    return_argmax: bool
    merging: Merging

    def results(self) -> tuple[TensorSpec | None, ...]:
        return self._forward_results(self.return_argmax)


@dataclass(frozen=True, kw_only=True)
class BackwardProblem(LogitsProblem):
    loss_grad: TensorInfo
    entropy_grad: TensorInfo | None = None
    statistics: TensorInfo
    logits: TensorInfo
    labels: TensorInfo
    label_smoothing: Number
    z_coeff: Number
    logit_scale: Number = OFF
    softcap: Number = OFF
    options: Options

    def check(self) -> None:
        super().check()
        self._check_backward(self.loss_grad, self.entropy_grad, self.statistics)

    def results(self) -> tuple[TensorSpec]:
        return (TensorSpec(self.logits.shape, self.dtype),)

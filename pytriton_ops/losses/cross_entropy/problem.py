"""The cross entropy's arguments, their checks, and the results that follow from them.

The forward gives the losses, the statistics that the backward needs, and the argmax if it is asked
for. A row's statistics are a shift, which is its largest logit, and the sum of exp(logit - shift).
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import FLOATS, INDICES, check_info, check_integer
from pytriton_ops.runtime.plan import ceil_div
from pytriton_ops.runtime.problem import (
    Number,
    Problem,
    TensorInfo,
    TensorSpec,
    arithmetic_dtype,
    float64_among,
)

_MOST_CLASSES = _MOST_ROWS = 2**30  # the kernels count both in 32 bits, and only offsets in 64

# The output layer is walked in eighths, which leaves room under a quarter of the whole logits. A
# narrow slice would spend its time on the hidden state's fp32 gradient, which each slice rewrites,
# and a wide one gains nothing.
_SLICES, _NARROWEST_SLICE, _WIDEST_SLICE, _MATRIX_TILE = 8, 2048, 16384, 256


class Options(NamedTuple):
    ignore_index: int
    vocab_start: int  # the first class that this rank holds
    vocab_size: int  # over all ranks, without padding
    backend: Backend | None


class Merging(NamedTuple):
    """How the forward turns the slices' summaries into losses. The backward needs none of it."""

    group_name: str | None
    allow_unknown_labels: bool = False


class CrossEntropyProblem(Problem):
    labels: TensorInfo
    label_smoothing: Number
    z_coeff: Number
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

    def _check_backward(self, loss_grad: TensorInfo, statistics: TensorInfo) -> None:
        for info, like in zip((loss_grad, statistics), self._forward_results(False), strict=False):
            assert like is not None
            check_info(info, [like.dtype], self.device, like.shape)

    def _forward_results(
        self, with_argmax: bool
    ) -> tuple[TensorSpec, TensorSpec, TensorSpec | None]:
        shape, dtype = self.labels.shape, arithmetic_dtype(self.dtype)
        argmax = TensorSpec(shape, torch.int64) if with_argmax else None
        return TensorSpec(shape, dtype), TensorSpec((2, *shape), dtype), argmax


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


@dataclass(frozen=True)
class ForwardProblem(LogitsProblem):
    logits: TensorInfo
    labels: TensorInfo
    label_smoothing: Number
    z_coeff: Number
    options: Options
    return_argmax: bool
    merging: Merging

    def results(self) -> tuple[TensorSpec, TensorSpec, TensorSpec | None]:
        return self._forward_results(self.return_argmax)


@dataclass(frozen=True)
class BackwardProblem(LogitsProblem):
    loss_grad: TensorInfo
    statistics: TensorInfo
    logits: TensorInfo
    labels: TensorInfo
    label_smoothing: Number
    z_coeff: Number
    options: Options

    def check(self) -> None:
        super().check()
        self._check_backward(self.loss_grad, self.statistics)

    def results(self) -> tuple[TensorSpec]:
        return (TensorSpec(self.logits.shape, self.dtype),)


class LinearProblem(CrossEntropyProblem):
    hidden: TensorInfo
    weight: TensorInfo
    weight_grad_into: TensorInfo | None

    @property
    def dtype(self) -> torch.dtype:
        return self.hidden.dtype

    @property
    def width(self) -> int:
        return self.weight.shape[0]

    @property
    def slice_width(self) -> int:
        even = min(max(ceil_div(self.classes, _SLICES), _NARROWEST_SLICE), _WIDEST_SLICE)
        return ceil_div(min(even, max(self.classes, 1)), _MATRIX_TILE) * _MATRIX_TILE

    @property
    def slices(self) -> list[slice]:
        """Of the weight's rows. A rank that holds only padding has one, which is empty."""
        starts = range(0, max(self.classes, 1), self.slice_width)
        return [slice(start, min(start + self.slice_width, self.classes)) for start in starts]

    def check(self) -> None:
        self._check_with(self.hidden)
        check_info(self.weight, [self.dtype], self.device, (self.width, self.hidden.shape[-1]))
        check_info(self.weight_grad_into, [torch.float32], self.device, self.weight.shape)


@dataclass(frozen=True)
class LinearForwardProblem(LinearProblem):
    hidden: TensorInfo
    weight: TensorInfo
    weight_grad_into: TensorInfo | None  # only handed on to the backward
    labels: TensorInfo
    label_smoothing: Number
    z_coeff: Number
    options: Options
    return_argmax: bool
    merging: Merging

    def results(self) -> tuple[TensorSpec, TensorSpec, TensorSpec | None]:
        return self._forward_results(self.return_argmax)


@dataclass(frozen=True)
class LinearBackwardProblem(LinearProblem):
    """Its results are the gradients of the hidden state and of the weight."""

    loss_grad: TensorInfo
    statistics: TensorInfo
    hidden: TensorInfo
    weight: TensorInfo
    weight_grad_into: TensorInfo | None
    labels: TensorInfo
    label_smoothing: Number
    z_coeff: Number
    options: Options
    wants_hidden: bool
    wants_weight: bool

    def check(self) -> None:
        super().check()
        self._check_backward(self.loss_grad, self.statistics)

    def results(self) -> tuple[TensorSpec | None, TensorSpec | None]:
        returns_weight = self.wants_weight and self.weight_grad_into is None
        return (
            TensorSpec(self.hidden.shape, self.dtype) if self.wants_hidden else None,
            TensorSpec(self.weight.shape, self.dtype) if returns_weight else None,
        )

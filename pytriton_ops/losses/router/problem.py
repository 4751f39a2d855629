"""The router losses' arguments, their checks, and the results that follow from them."""

import math
from dataclasses import dataclass
from typing import Literal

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

ScoreFunction = Literal["softmax", "sigmoid", "sqrtsoftplus"]  # kernels number them in this order
MAX_EXPERTS = 1024  # a warp holds a token's logits, keys and sums in registers


class RouterProblem(Problem):
    logits: TensorInfo  # [..., experts]
    valid: TensorInfo | None
    sequence_ids: TensorInfo | None
    sequences: int  # 1 without ids
    score_function: ScoreFunction
    z_coeff: Number
    backend: Backend | None

    @property
    def device(self) -> torch.device:
        return self.logits.device

    @property
    def tokens(self) -> int:
        return math.prod(self.logits.shape[:-1])

    @property
    def experts(self) -> int:
        return self.logits.shape[-1]

    @property
    def weights_like(self) -> TensorSpec:
        """What the forward leaves for the backward.

        First comes d aux / d score for each sequence and expert. Scores sum to 1, so a constant
        taken off a sequence's weights changes no gradient: they are centred on zero, where they
        cancel least. Last comes one factor, (d z / d logsumexp) / logsumexp.
        """
        return TensorSpec((self.sequences * self.experts + 1,), arithmetic_dtype(self.logits.dtype))

    def why_unsupported(self) -> str | None:
        if self.experts > MAX_EXPERTS:
            return f"logits has {self.experts} experts; its kernels take at most {MAX_EXPERTS}"
        return float64_among(self.logits.dtype)

    def check(self) -> None:
        check_info(self.logits, FLOATS)
        if not self.logits.shape or self.experts == 0:
            raise ValueError(f"logits has shape {self.logits.shape}; expected (..., experts)")
        check_info(
            self.valid,
            [torch.bool, *(() if self.sequence_ids else INDICES)],
            self.device,
            self.logits.shape[:-1],
        )
        check_info(self.sequence_ids, INDICES, self.device, self.logits.shape[:-1])
        check_integer("num_sequences", self.sequences, 1)


@dataclass(frozen=True)
class ForwardProblem(RouterProblem):
    """Its results are the two losses, the counts [sequences, experts], and the weights."""

    logits: TensorInfo
    valid: TensorInfo | None
    sequence_ids: TensorInfo | None
    running_counts: TensorInfo | None
    sequences: int
    score_function: ScoreFunction
    z_coeff: Number
    backend: Backend | None
    topk: int
    aux_coeff: Number
    group_name: str | None
    grad_enabled: bool  # where the user called, since it is off inside an autograd function

    def check(self) -> None:
        super().check()
        check_integer("topk", self.topk, 1, self.experts)
        running = self.running_counts
        check_info(running, [torch.int64], self.device, [self.experts])
        if running and not running.is_dense():
            raise ValueError(f"running_counts has stride {running.strides[0]}; expected 1")
        if running and self.sequence_ids:
            raise ValueError(
                "running_counts and sequence_ids are both given; expected one at most, "
                "since a sequence does not continue into the next microbatch"
            )

    def results(self) -> tuple[TensorSpec, TensorSpec, TensorSpec, TensorSpec]:
        loss = TensorSpec((), self.weights_like.dtype)
        return (
            loss,
            loss,
            TensorSpec((self.sequences, self.experts), torch.int64),
            self.weights_like,
        )


@dataclass(frozen=True)
class BackwardProblem(RouterProblem):
    logits: TensorInfo
    valid: TensorInfo | None
    sequence_ids: TensorInfo | None
    weights: TensorInfo
    aux_grad: TensorInfo | None
    z_grad: TensorInfo | None
    sequences: int
    score_function: ScoreFunction
    z_coeff: Number
    backend: Backend | None

    @property
    def has_z_loss(self) -> bool:
        return self.z_grad is not None and not self.z_coeff.is_zero

    def check(self) -> None:
        super().check()
        shape, dtype = self.weights_like
        check_info(self.weights, [dtype], self.device, shape)
        for grad in (self.aux_grad, self.z_grad):
            check_info(grad, [dtype], self.device, ())

    def results(self) -> tuple[TensorSpec]:
        return (TensorSpec(self.logits.shape, self.logits.dtype),)

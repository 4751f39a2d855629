"""The arguments of the MTP targets and loss, their checks, and the results that follow."""

from dataclasses import dataclass

import torch

from pytriton_ops.losses.packing import Sharding, check_cu_seqlens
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

MAX_DEPTH = 2**16 - 1  # the loss kernels give each depth a row of their grid
_MASK_DTYPES = (torch.bool, torch.uint8, *INDICES, *FLOATS)
_COUNT_DTYPES = {torch.bool: torch.int64, torch.float32: torch.float32}  # by the targets' mask


@dataclass(frozen=True)
class TargetsProblem(Problem):
    """Its results are labels, mask, and counts for depths 0 to `depth`.

    Malformed boundaries make the counts -1, or NaN where they are sums of weights.
    """

    labels: TensorInfo
    loss_mask: TensorInfo
    depth: int
    cu_seqlens: TensorInfo | None
    rank: int
    ranks: int
    zigzag: bool
    group_name: str | None
    backend: Backend | None
    weighted: bool = False
    ignore_index: int | None = None

    @property
    def device(self) -> torch.device:
        return self.labels.device

    @property
    def sharding(self) -> Sharding:
        return Sharding(self.labels.shape[1], self.rank, self.ranks, self.zigzag)

    def check(self) -> None:
        check_info(self.labels, INDICES)
        check_info(self.loss_mask, _MASK_DTYPES, self.device, self.labels.shape)
        check_integer("depth", self.depth, 1)
        if self.ignore_index is not None:
            limits = torch.iinfo(self.labels.dtype)
            check_integer("ignore_index", self.ignore_index, limits.min, limits.max)
        if self.cu_seqlens:
            check_cu_seqlens(self.cu_seqlens, self.device)

    def results(self) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
        shape = (self.depth, *self.labels.shape)
        mask = TensorSpec(shape, torch.float32 if self.weighted else torch.bool)
        counts = TensorSpec((self.depth + 1,), _COUNT_DTYPES[mask.dtype])
        return TensorSpec(shape, self.labels.dtype), mask, counts


class LossProblem(Problem):
    mask: TensorInfo
    counts: TensorInfo
    main_count: TensorInfo | None
    factor: Number
    backend: Backend | None
    dtype: torch.dtype  # of the tokens' losses

    @property
    def device(self) -> torch.device:
        return self.mask.device

    @property
    def depth(self) -> int:
        return self.mask.shape[0]

    @property
    def tokens(self) -> int:
        return self.mask.shape[1] * self.mask.shape[2]

    def why_unsupported(self) -> str | None:
        if self.depth > MAX_DEPTH:
            return f"the depth is {self.depth}; its kernels take at most {MAX_DEPTH}"
        return float64_among(self.dtype)

    def check(self) -> None:
        check_info(self.mask, list(_COUNT_DTYPES))
        if len(self.mask.shape) != 3 or self.depth == 0:
            raise ValueError(f"targets.mask has shape {self.mask.shape}; expected (depth, b, s)")
        check_info(self.counts, [_COUNT_DTYPES[self.mask.dtype]], self.device, [self.depth])
        check_info(self.main_count, [self.counts.dtype], self.device, ())


@dataclass(frozen=True)
class ForwardProblem(LossProblem):
    """Its results are the loss and each depth's mean."""

    losses: list[TensorInfo]  # one stacked tensor, or one for each depth
    mask: TensorInfo
    counts: TensorInfo
    main_count: TensorInfo | None
    factor: Number
    backend: Backend | None

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.losses[0].dtype

    def check(self) -> None:
        super().check()
        if len(self.losses) == 1 and len(self.losses[0].shape) == 3:
            stacked = self.losses[0]._replace(name="token_losses")
            return check_info(stacked, FLOATS, self.device, self.mask.shape)
        if len(self.losses) != self.depth:
            raise ValueError(
                f"token_losses holds {len(self.losses)} tensors; "
                f"expected {self.depth}, one per depth"
            )
        for depth, info in enumerate(self.losses):
            check_info(info, [self.dtype] if depth else FLOATS, self.device, self.mask.shape[1:])

    def results(self) -> tuple[TensorSpec, TensorSpec]:
        dtype = arithmetic_dtype(self.dtype)
        return TensorSpec((), dtype), TensorSpec((self.depth,), dtype)


@dataclass(frozen=True)
class BackwardProblem(LossProblem):
    loss_grad: TensorInfo
    mask: TensorInfo
    counts: TensorInfo
    main_count: TensorInfo | None
    factor: Number
    dtype: torch.dtype
    backend: Backend | None

    def check(self) -> None:
        super().check()
        check_info(self.loss_grad, [arithmetic_dtype(self.dtype)], self.device, ())

    def results(self) -> tuple[TensorSpec]:
        return (TensorSpec(self.mask.shape, self.dtype),)

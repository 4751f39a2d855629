"""A call without its data: all that checks and plans may depend on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

WIDEST_ACCESS = 16  # bytes


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0  # the address modulo WIDEST_ACCESS
    name: str = ""  # errors call it this, and a plan finds the real tensor by it

    @classmethod
    def of(cls, tensor: Tensor, name: str = "", misalignment: int = 0) -> "TensorInfo":
        shape = tuple(tensor.shape)
        return cls(shape, tensor.stride(), tensor.dtype, tensor.device, misalignment, name)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def is_dense(self, last_dims: int | None = None) -> bool:
        """Whether the last dimensions, by default all, are contiguous."""
        expected = 1
        for size, stride in list(zip(self.shape, self.strides, strict=True))[::-1][:last_dims]:
            if size != 1 and stride != expected:
                return 0 in self.shape
            expected *= size
        return True


class Number(NamedTuple):
    """A float that may differ in every call. A plan may know only whether it is zero."""

    name: str
    is_zero: bool = False
    is_on_device: bool = False  # as a float64 tensor, which is never taken for zero


class Integer(NamedTuple):
    """An int that may differ in every call."""

    name: str
    is_zero: bool = False


class TensorSpec(NamedTuple):
    """A contiguous tensor that is yet to be made."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Problem(ABC):
    """Each subclass is a dataclass whose fields declare an operator's arguments, in order.

    A field is a `TensorInfo`, an optional one or a list of them; a `Number` or an `Integer`; or
    else an option, which may be a NamedTuple of options.
    """

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    def requested_backend(self) -> str | None:
        """The field `backend`, unless a subclass keeps that in a record."""
        return self.backend  # type: ignore[attr-defined]

    @abstractmethod
    def check(self) -> None:
        """Raises for bad input. The type of each argument has been checked already."""

    @abstractmethod
    def results(self) -> tuple[TensorSpec | None, ...]: ...

    def why_unsupported(self) -> str | None:
        """Why the kernels cannot run this call, if they cannot."""
        return None


def float64_among(*dtypes: torch.dtype | None) -> str | None:
    """The commonest reason why the kernels cannot run."""
    if torch.float64 in dtypes:
        return "its kernels take float32, bfloat16 and float16, but not float64"
    return None


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = []
    step = 1
    for size in reversed(shape):
        strides.append(step)
        step = step * max(size, 1)
    return tuple(reversed(strides))

"""How kernels find a row in tensors of any strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pytriton_ops.norm.problem import NormProblem
from pytriton_ops.runtime.problem import WIDEST_ACCESS, TensorInfo

MAX_LEVELS = 3
_GROUPS = -1  # stands for the axis of the groups that lie side by side in the dense dimensions


@dataclass(frozen=True)
class RowLayout:
    """The leading dimensions of some tensors, merged wherever all of them allow it."""

    hidden: int
    sizes: tuple[int, ...]  # innermost first
    axes: tuple[int | None, ...]  # the dimension that gives each level its stride

    @classmethod
    def of(cls, problem: NormProblem, tensors: Sequence[TensorInfo | None]) -> "RowLayout":
        sizes: list[int] = []
        axes: list[int] = []
        dense_dims, hidden = _dense_dims(problem), problem.hidden
        groups = _GROUPS, math.prod(problem.x.shape[-dense_dims:]) // hidden
        for axis, size in reversed([*enumerate(problem.x.shape[:-dense_dims]), groups]):
            if size == 1:
                continue
            if axes and all(
                _stride(info, axis, hidden) == _stride(info, axes[-1], hidden) * sizes[-1]
                for info in tensors
                if info
            ):
                sizes[-1] *= size
            else:
                sizes.append(size)
                axes.append(axis)
        if problem.rows <= 1:
            return cls(problem.hidden, (problem.rows,), (None,))
        return cls(problem.hidden, tuple(sizes), tuple(axes))

    @property
    def levels(self) -> int:
        return len(self.sizes)

    @property
    def shape_argument(self) -> tuple[int, ...]:
        """The row count, then (size, multiplier, shift) for each level but the outermost."""
        divisors = [_divisor(size) for size in self.sizes[:-1]]
        divisors += [(0, 0, 0)] * (MAX_LEVELS - self.levels)
        return (math.prod(self.sizes), *divisors[0], *divisors[1])

    def strides(self, info: TensorInfo | None) -> tuple[int, ...]:
        axes = [axis for axis in self.axes if axis is not None]
        strides = [_stride(info, axis, self.hidden) for axis in axes if info]
        return (*strides, *[0] * (MAX_LEVELS - len(strides)))

    def alignment(self, info: TensorInfo | None) -> int:
        """The widest access, in bytes, at whose multiples every row both starts and ends."""
        if info is None:
            return WIDEST_ACCESS
        return alignment(info, math.gcd(self.hidden, *self.strides(info)))


def narrowest_access(problem: NormProblem, layout: RowLayout, *tensors: TensorInfo | None) -> int:
    """The least alignment among these tensors and the weight, in bytes."""
    of_weight = alignment(problem.weight, problem.hidden) if problem.weight else WIDEST_ACCESS
    return min(of_weight, *map(layout.alignment, tensors))


def alignment(info: TensorInfo, elements: int) -> int:
    return math.gcd(WIDEST_ACCESS, info.misalignment, elements * info.dtype.itemsize)


def needing_copies(problem: NormProblem, tensors: Sequence[TensorInfo | None]) -> list[bool]:
    """Which of these tensors of x's shape the kernels cannot read where they are."""
    dims = _dense_dims(problem)
    if any(broken := [bool(info and not info.is_dense(dims)) for info in tensors]):
        return broken
    too_deep = RowLayout.of(problem, tensors).levels > MAX_LEVELS
    return [bool(too_deep and info and not info.is_dense()) for info in tensors]


def _dense_dims(problem: NormProblem) -> int:
    """The fewest last dimensions that hold whole rows. Those before them may have any strides."""
    dims = range(1, problem.normalized_dims + 1)
    return next(n for n in dims if math.prod(problem.x.shape[-n:]) % problem.hidden == 0)


def _stride(info: TensorInfo, axis: int, hidden: int) -> int:
    return hidden if axis == _GROUPS else info.strides[axis]


def _divisor(size: int) -> tuple[int, int, int]:
    """For n below 2^63, n // size is the high word of n * multiplier, shifted right."""
    bits = (size - 1).bit_length()
    multiplier = -(-(1 << 63 + bits) // size)
    return size, multiplier - (1 << 64), bits - 1  # its top bit is set, and arguments are signed

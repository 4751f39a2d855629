"""Where a norm's rows lie in its tensors."""

import math
from collections.abc import Sequence

from pytriton_ops.norm.problem import NormProblem
from pytriton_ops.runtime.problem import WIDEST_ACCESS, TensorInfo
from pytriton_ops.runtime.rows import MAX_LEVELS, RowLayout, alignment


def layout_of(problem: NormProblem, tensors: Sequence[TensorInfo | None]) -> RowLayout:
    shape, dims = problem.x.shape, _dense_dims(problem)
    groups = math.prod(shape[-dims:]) // problem.hidden
    return RowLayout.of(tensors, shape[:-dims], problem.hidden, groups)


def narrowest_access(problem: NormProblem, layout: RowLayout, *tensors: TensorInfo | None) -> int:
    """The least alignment among these tensors and the weight, in bytes."""
    of_weight = alignment(problem.weight, problem.hidden) if problem.weight else WIDEST_ACCESS
    return min(of_weight, *map(layout.alignment, tensors))


def needing_copies(problem: NormProblem, tensors: Sequence[TensorInfo | None]) -> list[bool]:
    """Which of these tensors of x's shape the kernels cannot read where they are."""
    dims = _dense_dims(problem)
    if any(broken := [bool(info and not info.is_dense(dims)) for info in tensors]):
        return broken
    too_deep = layout_of(problem, tensors).levels > MAX_LEVELS
    return [bool(too_deep and info and not info.is_dense()) for info in tensors]


def _dense_dims(problem: NormProblem) -> int:
    """The fewest last dimensions that hold whole rows. Those before them may have any strides."""
    dims = range(1, problem.normalized_dims + 1)
    return next(n for n in dims if math.prod(problem.x.shape[-n:]) % problem.hidden == 0)

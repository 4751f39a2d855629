"""The compile-time choices of the Triton kernels."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from pytriton_ops.norm.layout import (
    MAX_LEVELS,
    WIDEST_ACCESS,
    RowLayout,
    alignment,
    narrowest_access,
)
from pytriton_ops.norm.plan import FINISH_COLUMNS, Tiled, ceil_div, next_power_of_two, ring_stages
from pytriton_ops.norm.problem import BackwardProblem, ForwardProblem, Problem, TensorInfo
from pytriton_ops.norm.rules import Rules
from pytriton_ops.runtime.device import Device
from pytriton_ops.runtime.triton import FLOAT, INTEGER, Declared, Parameter, TritonKernel, pointer

_MAX_WARPS = 16  # leaves each thread 128 registers
_SCRATCH_BYTES = 18 * 1024  # a bound on what Triton uses to sum and to change layouts
# How many columns of a row a program can hold without spilling, in any kernel.
_MAX_COLUMNS = 8192
_ROWS_PER_THREAD = 2  # each costs a 64-bit offset for every tensor
_SHAPE = (INTEGER,) * (1 + 3 * (MAX_LEVELS - 1))


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int

    @classmethod
    def of(cls, hidden: int, max_columns: int, min_warps: int, vector: int, rules: Rules) -> "Tile":
        """`vector` is the fewest elements that any access moves."""
        columns = min(next_power_of_two(hidden), max_columns)
        warp_elements = 32 * rules.columns_per_thread
        warps = min(max(columns // warp_elements, min_warps), _MAX_WARPS)
        rows_side_by_side = max(1, 32 * warps // max(1, columns // vector))
        rows = min(max(1, warps * warp_elements // columns), _ROWS_PER_THREAD * rows_side_by_side)
        return cls(rows, columns, warps)


def forward(problem: ForwardProblem, layout: RowLayout, rules: Rules) -> Tiled:
    access = narrowest_access(problem, layout, problem.x, problem.residual)
    holds_more = access == WIDEST_ACCESS and not problem.options.layout_independent
    columns = _MAX_COLUMNS * 2 if holds_more else _MAX_COLUMNS
    if problem.hidden > columns:
        columns //= 2  # the compiler overlaps a loop's slabs, and two full ones would spill
    warps = rules.stacked_block_threads // 32
    tile = Tile.of(problem.hidden, columns, warps, _vector(problem, access), rules)
    signature = [
        *_strided(problem.x, layout),
        *_strided(problem.residual, layout),
        _weight(problem),
        _fresh(problem.out_dtype),
        pointer(torch.float32),
        _fresh(problem.normalized_dtype if problem.stores_sum else None),
        _SHAPE,
        FLOAT,
    ]
    constants = _norm_constants(problem, layout, tile)
    constants["LAYOUT_INDEPENDENT"] = problem.options.layout_independent
    return Tiled(_kernel("rms_norm_forward", signature, tile.warps, constants), tile.rows)


def split(problem: BackwardProblem, layout: RowLayout, rules: Rules) -> Tiled:
    tile = _backward_tile(problem, layout, rules)
    vector = _vector(problem, narrowest_access(problem, layout, problem.dy, problem.x))
    strip_columns = rules.strip_bytes // problem.x.dtype.itemsize
    strips = ceil_div(problem.hidden, strip_columns) if problem.wanted.dweight else 0
    signature = _backward_signature(problem, layout, _dweight(problem))
    constants = {
        **_norm_constants(problem, layout, tile),
        "STRIPS": strips,
        "STRIP_ROWS": min(8, _ROWS_PER_THREAD * vector) * 32 * tile.warps // strip_columns,
        "STRIP_COLUMNS": strip_columns,
        "ACCUMULATES": problem.into is not None,
    }
    kernel = _kernel("rms_norm_backward_split", signature, tile.warps, constants)
    return Tiled(kernel, tile.rows, strips)


def persistent(
    problem: BackwardProblem, layout: RowLayout, device: Device, rules: Rules
) -> Tiled | None:
    tile = _backward_tile(problem, layout, rules)
    inputs = [info for info in (problem.dy, problem.x, problem.add) if info]
    element_bytes = sum(info.dtype.itemsize for info in inputs)
    stages = 1
    if problem.hidden <= tile.columns:
        useful_bytes = tile.rows * problem.hidden * element_bytes
        stage_bytes = tile.rows * (tile.columns * element_bytes + 4)
        room = device.shared_bytes - _SCRATCH_BYTES
        stages += ring_stages(useful_bytes, stage_bytes, room, rules)  # the last has no buffer
    elif narrowest_access(problem, layout, *inputs) < WIDEST_ACCESS or element_bytes > 6:
        return None  # two slabs of such rows would spill
    signature = _backward_signature(problem, layout, _fresh(torch.float32))
    constants = {
        **_norm_constants(problem, layout, tile),
        "STAGES": stages,
        "DEPENDENT_LAUNCH": device.has_dependent_launch,
    }
    return Tiled(_kernel("rms_norm_backward", signature, tile.warps, constants), tile.rows)


def finish(problem: BackwardProblem, device: Device) -> TritonKernel:
    constants = {
        "HIDDEN": problem.hidden,
        "ROWS": 256,  # more than any GPU's SMs, so one tile is enough
        "COLUMNS": FINISH_COLUMNS,
        "ACCUMULATES": problem.into is not None,
        "DEPENDENT_LAUNCH": device.has_dependent_launch,
    }
    signature = [_fresh(torch.float32), _dweight(problem), INTEGER]
    return _kernel("rms_norm_finish", signature, _MAX_WARPS, constants)


def exact(problem: BackwardProblem, layout: RowLayout) -> Tiled:
    # One warp needs no barrier. Loads of two columns leave all of a column's rows in one thread.
    rows, columns = 16, 64
    signature: list[Declared] = []
    for info in (problem.dy, problem.x):
        elements = min(layout.alignment(info) // info.dtype.itemsize, 2)
        strides = (Parameter("i64", elements),) * MAX_LEVELS
        signature += [pointer(info.dtype, elements * info.dtype.itemsize), strides]
    signature += [pointer(torch.float32), pointer(torch.int64), _SHAPE]
    constants = {
        "HIDDEN": problem.hidden,
        "LEVELS": layout.levels,
        "ROWS": rows,
        "COLUMNS": columns,
        "ROUND_BEFORE_WEIGHT": bool(problem.options.round_before_weight),
    }
    kernel = _kernel("rms_norm_exact_dweight", signature, 1, constants)
    return Tiled(kernel, rows, ceil_div(problem.hidden, columns))


def _backward_tile(problem: BackwardProblem, layout: RowLayout, rules: Rules) -> Tile:
    """Both backward kernels use it, so that a row's dx does not depend on the number of rows."""
    access = narrowest_access(problem, layout, problem.dy, problem.x, problem.add)
    return Tile.of(problem.hidden, _MAX_COLUMNS, _MAX_WARPS, _vector(problem, access), rules)


def _vector(problem: Problem, access_bytes: int) -> int:
    return max(1, access_bytes // problem.x.dtype.itemsize)


def _kernel(
    name: str, signature: Sequence[Declared], warps: int, constants: Mapping[str, Hashable]
) -> TritonKernel:
    return TritonKernel(f"norm.{name}", tuple(signature), warps, tuple(constants.items()))


def _norm_constants(problem: Problem, layout: RowLayout, tile: Tile) -> dict[str, Hashable]:
    return {
        "HIDDEN": problem.hidden,
        "LEVELS": layout.levels,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "ZERO_CENTERED": bool(problem.options.zero_centered_gamma),
        "ROUND_BEFORE_WEIGHT": bool(problem.options.round_before_weight),
    }


def _backward_signature(
    problem: BackwardProblem, layout: RowLayout, sums: Parameter | None
) -> list[Declared]:
    return [
        *_strided(problem.dy, layout),
        *_strided(problem.x, layout),
        *_strided(problem.add, layout),
        pointer(torch.float32),
        _weight(problem),
        _fresh(problem.wanted.dx_dtype),
        _fresh(problem.wanted.second_dx_dtype),
        sums,
        _SHAPE,
    ]


def _strided(info: TensorInfo | None, layout: RowLayout) -> tuple[Declared, Declared]:
    if info is None:
        return None, None
    aligned = layout.alignment(info)
    stride = Parameter("i64", aligned // info.dtype.itemsize)
    return pointer(info.dtype, aligned), (stride,) * MAX_LEVELS


def _weight(problem: Problem) -> Parameter | None:
    weight = problem.weight
    return pointer(weight.dtype, alignment(weight, problem.hidden)) if weight else None


def _dweight(problem: BackwardProblem) -> Parameter | None:
    if problem.into:
        return pointer(torch.float32)
    return _fresh(problem.returned_dweight.dtype) if problem.returned_dweight else None


def _fresh(dtype: torch.dtype | None) -> Parameter | None:
    return pointer(dtype, WIDEST_ACCESS) if dtype else None

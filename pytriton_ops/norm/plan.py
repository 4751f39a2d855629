"""Launch plans: pure functions from a problem and a device's properties to kernel launches.

The choice of kernels, their grids and their arguments are the same for CUDA and Triton. How each
is compiled is up to `cuda_tiling` and `triton_tiling`.
"""

from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple, Protocol

from pytriton_ops.norm.layout import RowLayout
from pytriton_ops.norm.problem import BackwardProblem, ForwardProblem
from pytriton_ops.norm.rules import Rules
from pytriton_ops.runtime.device import Device
from pytriton_ops.runtime.launch import Argument, KernelSpec, Slot, Step

MAX_PERSISTENT_HIDDEN = 16384  # a wider weight gradient does not fit in an SM's registers
FINISH_COLUMNS = 32  # one 128-byte line of each partial row
_MAX_GRID_Y = 2**16 - 1  # the exact sum's bins could overflow only past 2^38 rows in one call


class Tiled(NamedTuple):
    kernel: KernelSpec
    rows_per_block: int
    column_blocks: int = 0

    def tiles(self, rows: int) -> int:
        return ceil_div(rows, self.rows_per_block)


class Kernels(Protocol):
    def forward(self, problem: ForwardProblem, layout: RowLayout, rules: Rules) -> Tiled: ...

    def split(self, problem: BackwardProblem, layout: RowLayout, rules: Rules) -> Tiled: ...

    def persistent(
        self, problem: BackwardProblem, layout: RowLayout, device: Device, rules: Rules
    ) -> Tiled | None:
        """None where that kernel would spill registers."""

    def finish(self, problem: BackwardProblem, device: Device) -> KernelSpec: ...

    def exact(self, problem: BackwardProblem, layout: RowLayout) -> Tiled: ...


# The order in which a call gives its addresses.
ForwardSlot = IntEnum("ForwardSlot", "X RESIDUAL WEIGHT Y RSTD SUM", start=0)
BackwardSlot = IntEnum(
    "BackwardSlot", "DY X RSTD WEIGHT ADD DX SECOND_DX DWEIGHT PARTIALS", start=0
)


class BackwardPlan(NamedTuple):
    steps: list[Step]
    partial_rows: int = 0  # the workspace: this many fp32 rows


def plan_forward(problem: ForwardProblem, kernels: Kernels, rules: Rules) -> list[Step]:
    if not problem.rows:
        return []
    layout = RowLayout.of(problem, [problem.x, problem.residual])
    tiled = kernels.forward(problem, layout, rules)
    x, residual, weight, y, rstd, total = map(Slot, ForwardSlot)
    arguments: list[Argument] = [
        *(x, layout.strides(problem.x), residual, layout.strides(problem.residual)),
        *(weight, y, rstd, total, layout.shape_argument, float(problem.options.eps)),
    ]
    return [Step(tiled.kernel, (tiled.tiles(problem.rows),), arguments)]


def plan_backward(
    problem: BackwardProblem, kernels: Kernels, device: Device, rules: Rules
) -> BackwardPlan:
    if problem.is_exact:
        dx_alone = replace(problem, into=None, wanted=problem.wanted._replace(dweight=False))
        dx_steps = plan_backward(dx_alone, kernels, device, rules).steps
        return BackwardPlan(dx_steps + _plan_exact_sum(problem, kernels, device, rules))

    layout = RowLayout.of(problem, [problem.dy, problem.x, problem.add])
    dy, x, rstd, weight, add, dx, second_dx, dweight, partials = map(Slot, BackwardSlot)

    def arguments(sums: Slot) -> list[Argument]:
        return [
            *(dy, layout.strides(problem.dy), x, layout.strides(problem.x)),
            *(add, layout.strides(problem.add), rstd, weight, dx, second_dx),
            *(sums, layout.shape_argument),
        ]

    one_launch = _takes_one_launch(problem, device, rules)
    tiled = None if one_launch else kernels.persistent(problem, layout, device, rules)
    if tiled is None:
        tiled = kernels.split(problem, layout, rules)
        blocks = tiled.column_blocks + (tiled.tiles(problem.rows) if problem.wanted.dx_dtype else 0)
        return BackwardPlan([Step(tiled.kernel, (blocks,), arguments(dweight))] if blocks else [])

    blocks = min(tiled.tiles(problem.rows), device.sm_count - problem.options.sm_margin)
    finish_grid = (ceil_div(problem.hidden, FINISH_COLUMNS),)
    steps = [
        Step(tiled.kernel, (blocks,), arguments(partials)),
        Step(kernels.finish(problem, device), finish_grid, [partials, dweight, blocks], True),
    ]
    return BackwardPlan(steps, blocks)


def _plan_exact_sum(
    problem: BackwardProblem, kernels: Kernels, device: Device, rules: Rules
) -> list[Step]:
    """The grid is strips of columns by shares of the rows. No choice here can change the sum."""
    if not problem.rows:
        return []
    layout = RowLayout.of(problem, [problem.dy, problem.x])
    tiled = kernels.exact(problem, layout)
    shares = _exact_shares(problem, tiled, device, rules)
    dy, x, rstd, state = (Slot(BackwardSlot[name]) for name in ("DY", "X", "RSTD", "DWEIGHT"))
    arguments: list[Argument] = [
        *(dy, layout.strides(problem.dy), x, layout.strides(problem.x)),
        *(rstd, state, layout.shape_argument),
    ]
    return [Step(tiled.kernel, (tiled.column_blocks, shares), arguments)]


def _exact_shares(problem: BackwardProblem, tiled: Tiled, device: Device, rules: Rules) -> int:
    """Each share costs a flush of every column, and keeps a block's rows in flight."""
    to_fill = device.sm_count * rules.bytes_in_flight // (tiled.rows_per_block * problem.row_bytes)
    affordable = min(problem.rows // rules.exact_fill_rows, rules.exact_fill_shares)
    shares = max(1, problem.rows // rules.exact_rows_per_flush, min(to_fill, affordable))
    return min(shares, _MAX_GRID_Y)


def _takes_one_launch(problem: BackwardProblem, device: Device, rules: Rules) -> bool:
    if not problem.wanted.dweight or problem.hidden > MAX_PERSISTENT_HIDDEN:
        return True
    stays_in_l2 = problem.rows * problem.row_bytes <= device.l2_bytes * rules.l2_share
    return problem.rows < rules.one_launch_rows or (
        stays_in_l2 and problem.rows <= rules.one_launch_rows_in_l2
    )


def ring_stages(useful_bytes: int, stage_bytes: int, room: int, rules: Rules) -> int:
    """How many stages keep enough loads in flight beside the one in use, as far as they fit."""
    wanted = max(rules.min_stages, 1 + ceil_div(rules.bytes_in_flight, max(useful_bytes, 8192)))
    return min(wanted, room // stage_bytes)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()

"""The backward for many rows: dx, and one partial weight gradient for each program."""

import triton
import triton.language as tl

from ..common.dependent_launch import launch_dependents
from .tiles import (
    load_dy_and_xhat,
    load_gamma,
    load_rstd,
    rounded_if_asked,
    write_dx,
)


@triton.jit
def rms_norm_backward(
    dy: tl.tensor,
    dy_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    add: "tl.tensor | None",
    add_strides: "tl.tuple | None",
    rstds: tl.tensor,
    weight: "tl.tensor | None",
    dx: "tl.tensor | None",
    second_dx: "tl.tensor | None",
    partials: tl.tensor,
    shape: tl.tuple,
    HIDDEN: tl.constexpr,
    LEVELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    ROUND_BEFORE_WEIGHT: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """One persistent program per SM walks over tiles of ROWS rows, with its loads pipelined.

    A row wider than COLUMNS has a second slab. Registers then hold one slab at a time, beside the
    weight gradient of both, and the first is read again.
    """
    tl.static_assert(HIDDEN <= 2 * COLUMNS)
    inputs = dy, dy_strides, x, x_strides
    outputs = dx, second_dx, add, add_strides
    first = tl.arange(0, COLUMNS)
    second = COLUMNS + first
    first_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    second_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    if HIDDEN <= COLUMNS:
        gamma = load_gamma(weight, first, HIDDEN, ZERO_CENTERED)

    program = tl.program_id(0).to(tl.int64)
    for tile in tl.range(program * ROWS, shape[0], tl.num_programs(0) * ROWS, num_stages=STAGES):
        rows = tile + tl.arange(0, ROWS)
        rstd = load_rstd(rstds, rows, shape)

        # The weight gradient, and the terms of mean(dxhat * xhat).
        gradient, xhat = load_dy_and_xhat(inputs, rstd, rows, first, shape, HIDDEN, LEVELS)
        first_sums = tl.fma(gradient, rounded_if_asked(xhat, x, ROUND_BEFORE_WEIGHT), first_sums)
        if HIDDEN <= COLUMNS:
            dxhat = gradient * gamma
        else:
            dxhat = gradient * load_gamma(weight, first, HIDDEN, ZERO_CENTERED)
        dot = tl.sum(dxhat * xhat, 1)
        if HIDDEN > COLUMNS:
            gradient, xhat = load_dy_and_xhat(inputs, rstd, rows, second, shape, HIDDEN, LEVELS)
            second_sums = tl.fma(
                gradient, rounded_if_asked(xhat, x, ROUND_BEFORE_WEIGHT), second_sums
            )
            dxhat = gradient * load_gamma(weight, second, HIDDEN, ZERO_CENTERED)
            dot += tl.sum(dxhat * xhat, 1)

        # The input gradient.
        if dx is not None:
            minus_mean = (dot * (-1.0 / HIDDEN))[:, None]
            if HIDDEN > COLUMNS:
                projected = tl.fma(xhat, minus_mean, dxhat)
                write_dx(outputs, projected, rstd, rows, second, shape, HIDDEN, LEVELS)
                gradient, xhat = load_dy_and_xhat(inputs, rstd, rows, first, shape, HIDDEN, LEVELS)
                dxhat = gradient * load_gamma(weight, first, HIDDEN, ZERO_CENTERED)
            projected = tl.fma(xhat, minus_mean, dxhat)
            write_dx(outputs, projected, rstd, rows, first, shape, HIDDEN, LEVELS)

    launch_dependents(DEPENDENT_LAUNCH)
    partial = partials + program * HIDDEN
    tl.store(partial + first, tl.sum(first_sums, 0), first < HIDDEN)
    if HIDDEN > COLUMNS:
        tl.store(partial + second, tl.sum(second_sums, 0), second < HIDDEN)

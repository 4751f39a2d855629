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
    config: tl.constexpr,
) -> None:
    """One persistent program per SM walks over tiles of rows, with its loads pipelined.

    A row wider than a tile has a second slab. Registers then hold one slab at a time, beside the
    weight gradient of both, and the first is read again.
    """
    tl.static_assert(config.hidden <= 2 * config.columns)
    inputs = dy, dy_strides, x, x_strides
    outputs = dx, second_dx, add, add_strides
    first = tl.arange(0, config.columns)
    second = config.columns + first
    first_sums = tl.zeros((config.rows, config.columns), tl.float32)
    second_sums = tl.zeros((config.rows, config.columns), tl.float32)
    if config.hidden <= config.columns:
        gamma = load_gamma(weight, first, config)

    program = tl.program_id(0).to(tl.int64)
    for tile in tl.range(
        program * config.rows, shape[0], tl.num_programs(0) * config.rows, num_stages=config.stages
    ):
        rows = tile + tl.arange(0, config.rows)
        rstd = load_rstd(rstds, rows, shape)

        # The weight gradient, and the terms of mean(dxhat * xhat).
        gradient, xhat = load_dy_and_xhat(inputs, rstd, rows, first, shape, config)
        first_sums = tl.fma(gradient, rounded_if_asked(xhat, x, config), first_sums)
        if config.hidden <= config.columns:
            dxhat = gradient * gamma
        else:
            dxhat = gradient * load_gamma(weight, first, config)
        dot = tl.sum(dxhat * xhat, 1)
        if config.hidden > config.columns:
            gradient, xhat = load_dy_and_xhat(inputs, rstd, rows, second, shape, config)
            second_sums = tl.fma(gradient, rounded_if_asked(xhat, x, config), second_sums)
            dxhat = gradient * load_gamma(weight, second, config)
            dot += tl.sum(dxhat * xhat, 1)

        # The input gradient.
        if dx is not None:
            minus_mean = (dot * (-1.0 / config.hidden))[:, None]
            if config.hidden > config.columns:
                projected = tl.fma(xhat, minus_mean, dxhat)
                write_dx(outputs, projected, rstd, rows, second, shape, config)
                gradient, xhat = load_dy_and_xhat(inputs, rstd, rows, first, shape, config)
                dxhat = gradient * load_gamma(weight, first, config)
            projected = tl.fma(xhat, minus_mean, dxhat)
            write_dx(outputs, projected, rstd, rows, first, shape, config)

    launch_dependents(config.dependent_launch)
    partial = partials + program * config.hidden
    tl.store(partial + first, tl.sum(first_sums, 0), first < config.hidden)
    if config.hidden > config.columns:
        tl.store(partial + second, tl.sum(second_sums, 0), second < config.hidden)

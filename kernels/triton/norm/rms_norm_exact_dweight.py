"""Adds the terms dy * xhat of every row to an ExactSum, with no rounding.

`pytriton_ops.norm.exact.digits` describes the format.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .gradients import load_terms
from .tiles import load_rstd

DIGIT_BITS = tl.constexpr(16)
BINS = tl.constexpr(16)


@triton.jit
def _binned(terms: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each term's bin, and the term in that bin's units: meaningless if it is not finite."""
    bins = (terms.to(tl.int32, bitcast=True) >> 27) & (BINS - 1)  # the exponent's top four bits
    # The factor is 2^(150 - 16 * bin), in two exact steps since no float holds 2^150.
    scales = ((254 - DIGIT_BITS * bins) << 23).to(tl.float32, bitcast=True)
    return bins, (terms * scales * 2.0**23).to(tl.int64)


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def _add(
    state: tl.tensor,
    plane: "tl.tensor | int",
    values: tl.tensor,
    columns: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Integer atomics give the same result in any order."""
    is_needed = (columns < config.hidden) & (values != 0)
    tl.atomic_add(
        state + plane * config.plane_stride + columns, values.to(tl.int64), is_needed, sem="relaxed"
    )


@triton.jit
def rms_norm_exact_dweight(
    dy: tl.tensor,
    dy_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    gate: "tl.tensor | None",
    gate_strides: "tl.tuple | None",
    rstds: tl.tensor,
    state: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> None:
    """A program takes a strip of a group's columns. Those of a strip take tiles of rows in turn.

    Registers cannot be indexed, so a tile is summed once for each bin that occurs in it. Each bin
    spans a factor of 65536, so that is two or three times for ordinary gradients.
    """
    inputs = dy, dy_strides, x, x_strides, gate, gate_strides
    STRIPS_PER_GROUP: tl.constexpr = (config.hidden + config.columns - 1) // config.columns
    group = 0 if config.groups == 1 else tl.program_id(0) // STRIPS_PER_GROUP
    strip = tl.program_id(0) - group * STRIPS_PER_GROUP
    columns = strip * config.columns + tl.arange(0, config.columns)
    state += group * config.hidden
    planes = tl.arange(0, BINS)[:, None]
    sums = tl.zeros((BINS, config.columns), tl.int64)
    has_plus_inf, has_minus_inf = (
        tl.zeros((config.columns,), tl.int32),
        tl.zeros((config.columns,), tl.int32),
    )

    tokens = shape[0] // config.groups
    for first in range(tl.program_id(1) * config.rows, tokens, tl.num_programs(1) * config.rows):
        rows = (first + tl.arange(0, config.rows)) * config.groups + group
        own = load_terms(inputs, 1.0, load_rstd(rstds, rows, shape), rows, columns, shape, config)
        terms = own.dweighted * own.rounded_xhat
        bins, units = _binned(terms)
        occurring = tl.reduce(tl.reduce(tl.where(terms == 0, 0, 1 << bins), 0, _either), 0, _either)

        # Only the last bin can hold a term that is not finite. A NaN is both infinities.
        if occurring >> (BINS - 1):
            has_plus_inf |= tl.max(tl.where(terms < float("inf"), 0, 1), 0)
            has_minus_inf |= tl.max(tl.where(terms > float("-inf"), 0, 1), 0)

        while occurring != 0:
            index = libdevice.ffs(occurring) - 1
            bin_sums = tl.sum(tl.where(bins == index, units, 0), 0)
            sums = tl.where(planes == index, sums + bin_sums[None, :], sums)
            occurring &= occurring - 1

    # A bin's low bits go to its own digit, and the rest to the next.
    carry = tl.zeros((config.columns,), tl.int64)
    for plane in range(BINS):
        whole = tl.sum(tl.where(planes == plane, sums, 0), 0)
        _add(state, plane, carry + (whole & ((1 << DIGIT_BITS) - 1)), columns, config)
        carry = whole >> DIGIT_BITS
    _add(state, BINS, carry, columns, config)
    _add(state, BINS + 1, has_plus_inf, columns, config)
    _add(state, BINS + 2, has_minus_inf, columns, config)

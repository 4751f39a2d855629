"""y = h * rstd * gamma, where h = x + residual as it is stored and rstd = rsqrt(mean(h²) + eps).

A gate's activation multiplies either x, before all that, or y.
"""

import triton
import triton.language as tl

from ..common.dependent_launch import wait_then_launch_dependents
from ..common.numbers import value_of
from .formulas import activation_of, rounded_if_asked, rounded_xhat
from .statistic import load_slab, row_statistic
from .tiles import load_gamma, load_packed, piece_columns, store_tile


@triton.jit
def _load_gates(
    gate: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    start: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> tl.tuple:
    gates: tl.tuple = ()
    for i in tl.static_range(config.pieces):
        columns = start + piece_columns(i, config)
        gates += (load_packed(gate, strides, rows, columns, shape, config),)
    return gates


@triton.jit
def rms_norm_forward(
    x: tl.tensor,
    x_strides: tl.tuple,
    residual: "tl.tensor | None",
    residual_strides: "tl.tuple | None",
    gate: "tl.tensor | None",
    gate_strides: "tl.tuple | None",
    weight: "tl.tensor | None",
    y: tl.tensor,
    rstd_out: tl.tensor,
    sum_out: "tl.tensor | None",
    shape: tl.tuple,
    eps: tl.tensor,
    config: tl.constexpr,
) -> None:
    """One program takes one slab of its rows at a time. Only a wider row is read twice."""
    SLAB: tl.constexpr = config.pieces * config.columns
    rows = tl.program_id(0).to(tl.int64) * config.rows + tl.arange(0, config.rows)
    if config.gates_first:
        inputs = x, x_strides, gate, gate_strides
    else:
        inputs = x, x_strides, residual, residual_strides
    wait_then_launch_dependents(config.wait)
    eps = value_of(eps)

    if config.gates_last and config.hidden <= SLAB:  # with x, to save a trip to memory
        gates = _load_gates(gate, gate_strides, rows, 0, shape, config)
    h, rstd = row_statistic(inputs, sum_out, rows, shape, eps, config)
    tl.store(rstd_out + rows, rstd, rows < shape[0])

    for start in range(0, config.hidden, SLAB):
        if config.hidden > SLAB:
            h = load_slab(inputs, sum_out, rows, start, shape, config, False)
            if config.gates_last:
                gates = _load_gates(gate, gate_strides, rows, start, shape, config)
        gamma: tl.tuple = ()
        for i in tl.static_range(config.pieces):
            gamma += (load_gamma(weight, start + piece_columns(i, config), config, rows),)
        for i in tl.static_range(config.pieces):
            result = rounded_xhat(h[i], rstd[:, None], config) * gamma[i]
            if config.rounds_before_gate:
                result = rounded_if_asked(result, config)
            if config.gates_last:
                result *= activation_of(gates[i].to(tl.float32), config)[0]
            store_tile(y, result, rows, start + piece_columns(i, config), shape, config)

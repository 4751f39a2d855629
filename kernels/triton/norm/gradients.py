"""What the backward kernels share: the terms that they work out, and how they store results.

`inputs` is dy, x and the gate, each followed by its strides. `outputs` is dx and the second input's
gradient, then the gradient to add and its strides.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .formulas import activation_of, rounded_xhat
from .tiles import load_tile, piece_columns, store_tile


class Terms(NamedTuple):
    """The compiler drops those that a kernel does not use."""

    dweighted: tl.tensor  # the gradient of xhat * gamma: dy, times an activation that comes last
    rounded_xhat: tl.tensor  # as the weight met it
    xhat: tl.tensor
    dxhat: tl.tensor
    activation: tl.tensor
    dgate: tl.tensor  # with the gate first, this has yet to be multiplied by the gradient of h


@triton.jit
def load_terms(
    inputs: tl.tuple,
    gamma: tl.tensor,
    rstd: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> Terms:
    dy, dy_strides, x, x_strides, gate, gate_strides = inputs
    dweighted = load_tile(dy, dy_strides, rows, columns, shape, config)
    h = load_tile(x, x_strides, rows, columns, shape, config)
    activation, dgate = 1.0, 0.0
    if gate is not None:
        gates = load_tile(gate, gate_strides, rows, columns, shape, config)
        activation, slope = activation_of(gates, config)
        if config.gates_first:
            dgate = h * slope
            h *= activation
        else:
            dgate = dweighted * gamma * (h * rstd) * slope
            dweighted *= activation
    rounded = rounded_xhat(h, rstd, config)
    return Terms(dweighted, rounded, h * rstd, dweighted * gamma, activation, dgate)


@triton.jit
def accumulate_dweight(sums: tl.tensor, terms: Terms) -> tl.tensor:
    return tl.fma(terms.dweighted, terms.rounded_xhat, sums)


@triton.jit
def write_before_mean(
    outputs: tl.tuple,
    terms: Terms,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> None:
    """A gate that comes last need not wait for the row's mean, and holds no registers meanwhile."""
    if config.gates_last and outputs[1] is not None:
        store_tile(outputs[1], terms.dgate, rows, columns, shape, config)


@triton.jit
def write_gradients(
    outputs: tl.tuple,
    terms: Terms,
    minus_mean: tl.tensor,
    rstd: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> None:
    """dh = rstd * (dxhat - xhat * mean(dxhat * xhat)) + add, and the gradients of h's inputs."""
    dx, second_dx, add, add_strides = outputs
    projected = tl.fma(terms.xhat, minus_mean, terms.dxhat)
    if add is None:
        dh = projected * rstd
    else:
        dh = tl.fma(projected, rstd, load_tile(add, add_strides, rows, columns, shape, config))
    if config.gates_first:
        first, second = dh * terms.activation, dh * terms.dgate
    else:
        first, second = dh, dh
    if dx is not None:
        store_tile(dx, first, rows, columns, shape, config)
    if second_dx is not None and not config.gates_last:
        store_tile(second_dx, second, rows, columns, shape, config)


@triton.jit
def write_gradients_of_held_rows(
    outputs: tl.tuple,
    pieces: tl.tuple,
    rstd: tl.tensor,
    rows: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> None:
    """The pieces are added up first, so that a row takes only one sum across threads."""
    terms = Terms(*pieces[0])  # inside another tuple, Triton 3.6 forgets the fields' names
    products = terms.dxhat * terms.xhat
    for i in tl.static_range(config.pieces):
        terms = Terms(*pieces[i])
        write_before_mean(outputs, terms, rows, piece_columns(i, config), shape, config)
        if i > 0:
            products = tl.fma(terms.dxhat, terms.xhat, products)
    minus_mean = (tl.sum(products, 1) * (-1.0 / config.hidden))[:, None]
    for i in tl.static_range(config.pieces):
        terms, columns = Terms(*pieces[i]), piece_columns(i, config)
        write_gradients(outputs, terms, minus_mean, rstd, rows, columns, shape, config)


@triton.jit
def earlier_dweight(dweight: tl.tensor, columns: tl.tensor, config: tl.constexpr) -> tl.tensor:
    return tl.load(dweight + columns, columns < config.hidden) if config.accumulates else 0.0


@triton.jit
def write_dweight(
    dweight: tl.tensor,
    sums: tl.tensor,
    earlier: tl.tensor,
    columns: tl.tensor,
    config: tl.constexpr,
) -> None:
    """One rounding, or an addition to an fp32 buffer."""
    if config.accumulates:
        sums += earlier
    tl.store(dweight + columns, sums.to(dweight.dtype.element_ty), columns < config.hidden)

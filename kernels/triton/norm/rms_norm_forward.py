"""y = h * rstd * gamma, where h = x + residual as it is stored and rstd = rsqrt(mean(h²) + eps)."""

import triton
import triton.language as tl

from ..common.dependent_launch import wait_then_launch_dependents
from .statistic import load_slab, row_statistic
from .tiles import load_gamma, piece_columns, rounded_if_asked, store_tile


@triton.jit
def rms_norm_forward(
    x: tl.tensor,
    x_strides: tl.tuple,
    residual: "tl.tensor | None",
    residual_strides: "tl.tuple | None",
    weight: "tl.tensor | None",
    y: tl.tensor,
    rstd_out: tl.tensor,
    sum_out: "tl.tensor | None",
    shape: tl.tuple,
    eps: tl.tensor,
    eps_tensor: "tl.tensor | None",
    config: tl.constexpr,
) -> None:
    """One program takes one slab of its rows at a time. Only a wider row is read twice."""
    SLAB: tl.constexpr = config.pieces * config.columns
    rows = tl.program_id(0).to(tl.int64) * config.rows + tl.arange(0, config.rows)
    inputs = x, x_strides, residual, residual_strides
    normalized = x if sum_out is None else sum_out
    wait_then_launch_dependents(config.wait)
    if eps_tensor is not None:
        eps = tl.load(eps_tensor)

    h, rstd = row_statistic(inputs, sum_out, rows, shape, eps, config)
    tl.store(rstd_out + rows, rstd, rows < shape[0])

    for start in range(0, config.hidden, SLAB):
        if config.hidden > SLAB:
            h = load_slab(inputs, sum_out, rows, start, shape, config, False)
        gamma: tl.tuple = ()
        for i in tl.static_range(config.pieces):
            gamma += (load_gamma(weight, start + piece_columns(i, config), config),)
        for i in tl.static_range(config.pieces):
            xhat = rounded_if_asked(h[i] * rstd[:, None], normalized, config)
            store_tile(y, xhat * gamma[i], rows, start + piece_columns(i, config), shape, config)

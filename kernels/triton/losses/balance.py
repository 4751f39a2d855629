"""What the kernels of fused_moe_aux_loss share."""

import triton
import triton.language as tl

from ..common.block import block_start, grid_size
from ..common.numbers import value_of


@triton.jit
def balance_scale(token_total: "tl.tensor | None", factor: tl.tensor) -> tl.tensor:
    """factor / token_total^2, or 0 for no tokens. If it is None, the factor already holds it."""
    factor = value_of(factor)
    if token_total is not None:
        tokens = tl.load(token_total).to(tl.float32)
        factor = tl.where(tokens == 0, 0.0, factor / tokens / tokens)
    return factor


@triton.jit
def strips(
    rows: tl.tensor, columns: tl.tensor, THREADS: tl.constexpr, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A thread keeps to one vector of columns and steps down the rows, so it reads its counts once.

    The grid has a thread for every vector of a row; those left over after whole rows have no work.
    Returns the threads' columns and first rows, and the step.
    """
    vectors = columns // VECTOR
    thread = block_start(THREADS) + tl.arange(0, THREADS)[:, None]
    row_step = grid_size(THREADS) // vectors
    first_row = tl.where(thread // vectors < row_step, thread // vectors, rows)
    return thread % vectors * VECTOR + tl.arange(0, VECTOR)[None, :], first_row, row_step


@triton.jit
def row_start(row: tl.tensor, columns: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """row * columns, written so that Triton sees a multiple of VECTOR."""
    return row * (columns // VECTOR) * VECTOR

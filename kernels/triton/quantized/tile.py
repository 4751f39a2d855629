"""Where a program's tile lies, in the kernels that write the columnwise copy."""

import triton
import triton.language as tl


@triton.jit
def own_tile(config: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its number from the top, its rows and its columns.

    The last rows come first, since the kernel before has just left those in L2.
    """
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    down = (tile // config.tiles_across).to(tl.int64)
    columns = tile % config.tiles_across * config.columns + tl.arange(0, config.columns)
    return down, down * config.rows + tl.arange(0, config.rows), columns


@triton.jit
def store_transposed(
    matrix: tl.tensor,
    data: tl.tensor,
    own_rows: tl.tensor,
    columns: tl.tensor,
    rows: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Into a matrix of `config.hidden` by `rows`."""
    exists = (own_rows < rows)[:, None] & (columns < config.hidden)[None, :]
    tl.store(matrix + columns[None, :] * rows + own_rows[:, None], data, exists)

"""Delayed scaling's second copy: the bytes of the first, transposed."""

import triton
import triton.language as tl

from ..common.dependent_launch import wait_for_previous_kernel
from .tile import own_tile, store_transposed


@triton.jit
def quantized_transpose(
    data: tl.tensor, columnwise_data: tl.tensor, rows: tl.tensor, config: tl.constexpr
) -> None:
    _, own_rows, columns = own_tile(config)
    wait_for_previous_kernel(config.wait)
    exists = (own_rows < rows)[:, None] & (columns < config.hidden)[None, :]
    tile = tl.load(data + own_rows[:, None] * config.hidden + columns[None, :], exists)
    store_transposed(columnwise_data, tile, own_rows, columns, rows, config)

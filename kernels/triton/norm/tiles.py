"""What the RMSNorm kernels share. A tile is [rows, columns], and what lies outside is zero.

A tile's sides are powers of two. To waste few columns on a width such as 5120, a program holds its
rows as a tuple of `config.pieces` tiles, side by side.
"""

import triton
import triton.language as tl


@triton.jit
def row_offsets(
    rows: tl.tensor, shape: tl.tuple, strides: tl.tuple, config: tl.constexpr
) -> tl.tensor:
    """Where rows start. `shape` is the row count, then (size, multiplier, shift) per level."""
    offsets = 0
    for level in tl.static_range(config.levels - 1):
        high = tl.umulhi(rows.to(tl.uint64), shape[3 * level + 2].to(tl.uint64))
        outer = high.to(tl.int64) >> shape[3 * level + 3]
        offsets += (rows - outer * shape[3 * level + 1]) * strides[level]
        rows = outer
    return offsets + rows * strides[config.levels - 1]


@triton.jit
def piece_columns(piece: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    return piece * config.columns + tl.arange(0, config.columns)


@triton.jit
def inside(rows: tl.tensor, columns: tl.tensor, shape: tl.tuple, config: tl.constexpr) -> tl.tensor:
    return (rows < shape[0])[:, None] & (columns < config.hidden)[None, :]


@triton.jit
def load_packed(
    tensor: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> tl.tensor:
    """In the tensor's own dtype. Converting is a separate step so that loads can run ahead."""
    pointers = tensor + row_offsets(rows, shape, strides, config)[:, None] + columns[None, :]
    exists = inside(rows, columns, shape, config)
    if config.evict_first:
        values = tl.load(pointers, exists, 0.0, eviction_policy="evict_first")
    else:
        values = tl.load(pointers, exists, 0.0)
    return values


@triton.jit
def load_tile(
    tensor: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> tl.tensor:
    return load_packed(tensor, strides, rows, columns, shape, config).to(tl.float32)


@triton.jit
def store_tile(
    tensor: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> None:
    pointers = tensor + rows[:, None] * config.hidden + columns[None, :]
    tl.store(pointers, values.to(tensor.dtype.element_ty), inside(rows, columns, shape, config))


@triton.jit
def load_rstd(rstd: tl.tensor, rows: tl.tensor, shape: tl.tuple) -> tl.tensor:
    return tl.load(rstd + rows, rows < shape[0], 0.0)[:, None]


@triton.jit
def load_gamma(
    weight: "tl.tensor | None",
    columns: tl.tensor,
    config: tl.constexpr,
    rows: tl.tensor = None,  # needed only with groups
) -> tl.tensor:
    """A token's groups are rows that follow each other, each with its own part of the weight."""
    if weight is None:
        gamma = 1.0
    else:
        exists = columns < config.hidden
        if config.groups == 1:
            gamma = tl.load(weight + columns, exists, 0.0).to(tl.float32)[None, :]
        else:
            starts = (rows.to(tl.uint64) % config.groups).to(tl.int32) * config.hidden
            pointers = weight + starts[:, None] + columns[None, :]
            gamma = tl.load(pointers, exists[None, :], 0.0).to(tl.float32)
        if config.zero_centered_gamma:
            gamma += 1.0
    return gamma

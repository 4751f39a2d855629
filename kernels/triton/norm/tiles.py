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
) -> tl.tensor:
    if weight is None:
        gamma = 1.0
    else:
        gamma = tl.load(weight + columns, columns < config.hidden, 0.0).to(tl.float32)[None, :]
        if config.zero_centered_gamma:
            gamma += 1.0
    return gamma


@triton.jit
def rounded_if_asked(xhat: tl.tensor, normalized: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """With round_before_weight, xhat is rounded to the dtype that `normalized` points to."""
    if config.round_before_weight:
        xhat = xhat.to(normalized.dtype.element_ty).to(tl.float32)
    return xhat


@triton.jit
def load_dy_and_xhat(
    inputs: tl.tuple,
    rstd: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    dy, dy_strides, x, x_strides = inputs
    return (
        load_tile(dy, dy_strides, rows, columns, shape, config),
        load_tile(x, x_strides, rows, columns, shape, config) * rstd,
    )


@triton.jit
def write_dx(
    outputs: tl.tuple,
    projected: tl.tensor,
    rstd: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> None:
    """dx = rstd * projected + add, where projected = dxhat - xhat * mean(dxhat * xhat)."""
    dx, second_dx, add, add_strides = outputs
    if add is None:
        result = projected * rstd
    else:
        added = load_tile(add, add_strides, rows, columns, shape, config)
        result = tl.fma(projected, rstd, added)
    store_tile(dx, result, rows, columns, shape, config)
    if second_dx is not None:  # a fused add's inputs may differ in dtype
        store_tile(second_dx, result, rows, columns, shape, config)


@triton.jit
def write_dx_of_held_rows(
    outputs: tl.tuple,
    dxhat: tl.tuple,
    xhat: tl.tuple,
    rstd: tl.tensor,
    rows: tl.tensor,
    shape: tl.tuple,
    config: tl.constexpr,
) -> None:
    """The pieces are added up first, so that a row takes only one sum across threads."""
    terms = dxhat[0] * xhat[0]
    for i in tl.static_range(1, config.pieces):
        terms = tl.fma(dxhat[i], xhat[i], terms)
    minus_mean = (tl.sum(terms, 1) * (-1.0 / config.hidden))[:, None]
    for i in tl.static_range(config.pieces):
        projected = tl.fma(xhat[i], minus_mean, dxhat[i])
        write_dx(outputs, projected, rstd, rows, piece_columns(i, config), shape, config)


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

"""What the RMSNorm kernels share. A tile is [rows, columns], and what lies outside is zero."""

import triton
import triton.language as tl


@triton.jit
def row_offsets(
    rows: tl.tensor, shape: tl.tuple, strides: tl.tuple, LEVELS: tl.constexpr
) -> tl.tensor:
    """Where rows start. `shape` is the row count, then (size, multiplier, shift) per level."""
    offsets = 0
    for level in tl.static_range(LEVELS - 1):
        high = tl.umulhi(rows.to(tl.uint64), shape[3 * level + 2].to(tl.uint64))
        outer = high.to(tl.int64) >> shape[3 * level + 3]
        offsets += (rows - outer * shape[3 * level + 1]) * strides[level]
        rows = outer
    return offsets + rows * strides[LEVELS - 1]


@triton.jit
def inside(rows: tl.tensor, columns: tl.tensor, shape: tl.tuple, HIDDEN: tl.constexpr) -> tl.tensor:
    return (rows < shape[0])[:, None] & (columns < HIDDEN)[None, :]


@triton.jit
def load_tile(
    tensor: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    HIDDEN: tl.constexpr,
    LEVELS: tl.constexpr,
) -> tl.tensor:
    pointers = tensor + row_offsets(rows, shape, strides, LEVELS)[:, None] + columns[None, :]
    return tl.load(pointers, inside(rows, columns, shape, HIDDEN), 0.0).to(tl.float32)


@triton.jit
def store_tile(
    tensor: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    HIDDEN: tl.constexpr,
) -> None:
    pointers = tensor + rows[:, None] * HIDDEN + columns[None, :]
    tl.store(pointers, values.to(tensor.dtype.element_ty), inside(rows, columns, shape, HIDDEN))


@triton.jit
def load_rstd(rstd: tl.tensor, rows: tl.tensor, shape: tl.tuple) -> tl.tensor:
    return tl.load(rstd + rows, rows < shape[0], 0.0)[:, None]


@triton.jit
def load_gamma(
    weight: "tl.tensor | None",
    columns: tl.tensor,
    HIDDEN: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> tl.tensor:
    if weight is None:
        gamma = 1.0
    else:
        gamma = tl.load(weight + columns, columns < HIDDEN, 0.0).to(tl.float32)[None, :]
        if ZERO_CENTERED:
            gamma += 1.0
    return gamma


@triton.jit
def rounded_if_asked(
    xhat: tl.tensor, normalized: tl.tensor, ROUND_BEFORE_WEIGHT: tl.constexpr
) -> tl.tensor:
    """With ROUND_BEFORE_WEIGHT, xhat is rounded to the dtype that `normalized` points to."""
    if ROUND_BEFORE_WEIGHT:
        xhat = xhat.to(normalized.dtype.element_ty).to(tl.float32)
    return xhat


@triton.jit
def load_dy_and_xhat(
    inputs: tl.tuple,
    rstd: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    HIDDEN: tl.constexpr,
    LEVELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    dy, dy_strides, x, x_strides = inputs
    return (
        load_tile(dy, dy_strides, rows, columns, shape, HIDDEN, LEVELS),
        load_tile(x, x_strides, rows, columns, shape, HIDDEN, LEVELS) * rstd,
    )


@triton.jit
def write_dx(
    outputs: tl.tuple,
    projected: tl.tensor,
    rstd: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    HIDDEN: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """dx = rstd * projected + add, where projected = dxhat - xhat * mean(dxhat * xhat)."""
    dx, second_dx, add, add_strides = outputs
    if add is None:
        result = projected * rstd
    else:
        added = load_tile(add, add_strides, rows, columns, shape, HIDDEN, LEVELS)
        result = tl.fma(projected, rstd, added)
    store_tile(dx, result, rows, columns, shape, HIDDEN)
    if second_dx is not None:  # a fused add's inputs may differ in dtype
        store_tile(second_dx, result, rows, columns, shape, HIDDEN)


@triton.jit
def write_dweight(
    dweight: tl.tensor,
    sums: tl.tensor,
    columns: tl.tensor,
    HIDDEN: tl.constexpr,
    ACCUMULATES: tl.constexpr,
) -> None:
    """One rounding, or an addition to an fp32 buffer."""
    if ACCUMULATES:
        sums += tl.load(dweight + columns, columns < HIDDEN)
    tl.store(dweight + columns, sums.to(dweight.dtype.element_ty), columns < HIDDEN)

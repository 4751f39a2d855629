"""What the cross entropy's kernels share.

A summary is all that the loss needs of some columns of a row: the largest logit x, the sum of
`shifted_exp` of z, the sum of z, the label's x (NaN until it is found), and the first argmax. For
the entropy, the sum of each exp times its `distance_from` the shift follows. In memory, summaries
are [parts, fields, rows].
"""

import triton
import triton.language as tl

NO_COLUMN = tl.constexpr(2**31 - 1)


@triton.jit
def offset_of(row: tl.tensor, layout: tl.tuple) -> tl.tensor:
    """Finds a row in a tensor whose leading dimensions merge into at most three."""
    inner, middle = layout[0].to(tl.int32), layout[1].to(tl.int32)
    rest = row // inner
    return row % inner * layout[2] + rest % middle * layout[3] + rest // middle * layout[4]


@triton.jit
def shift_for(largest: tl.tensor) -> tl.tensor:
    """What is subtracted before exp. It is never -inf, so that -inf logits give 0, not NaN."""
    return tl.maximum(largest, -3.4028234663852886e38)


@triton.jit
def shifted_exp(x: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """exp(x - shift). Subtracting first keeps it accurate however large the logits are."""
    return tl.exp2((x - shift) * 1.442695041)


@triton.jit
def distance_from(z: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """As the entropy weighs it. Its exp is 0 long before the floor, and 0 * -inf is NaN."""
    return tl.maximum(z - shift, -200.0)


@triton.jit
def moved_sums(
    exp_sum: tl.tensor, distance_sum: tl.tensor, largest_z: tl.tensor, shift: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The sums of a summary whose largest z is this, for a shift that is no smaller."""
    factor = shifted_exp(largest_z, shift)
    return exp_sum * factor, (distance_sum + exp_sum * distance_from(largest_z, shift)) * factor


@triton.jit
def store_summary(
    at: tl.tensor,
    rows: tl.tensor,
    summary: tl.tuple,
    mask: "tl.tensor | None",
    config: tl.constexpr,
) -> None:
    for field in tl.static_range(5 + config.entropy):
        tl.store(at + field * rows, summary[field].to(tl.float32, bitcast=True), mask)


@triton.jit
def row_part(
    row: tl.tensor, width: tl.tensor, part: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The part of a row that one block takes. A row may start at any address, so it is

        | head | vectors of part 0 | vectors of part 1 | ... | tail |

    where the vectors are aligned. The head and the tail are shorter than one, and go to one part.
    Returns the columns where the vectors begin and end, and this block's first vector and end.
    """
    ITEM: tl.constexpr = row.dtype.element_ty.primitive_bitwidth // 8
    head = tl.minimum((-(row.to(tl.int64) // ITEM) & (config.vector - 1)).to(tl.int32), width)
    vectors = (width - head) // config.vector
    first = part * config.part_vectors
    end = tl.minimum(first + config.part_vectors, vectors)
    return head, head + vectors * config.vector, first, end


@triton.jit
def aligned(address: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The address of a vector, written so that Triton sees its alignment."""
    BYTES: tl.constexpr = config.vector * address.dtype.element_ty.primitive_bitwidth // 8
    return tl.multiple_of((address.to(tl.int64) & -BYTES).to(address.dtype), BYTES)


@triton.jit
def batch_place(
    load: tl.constexpr, vectors: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One load's [threads, vector] offsets in its batch, and which lie in the first `vectors`."""
    vector = load * config.threads + tl.arange(0, config.threads)[:, None]
    return vector * config.vector + tl.arange(0, config.vector)[None, :], vector < vectors


@triton.jit
def load_batch(start: tl.tensor, vectors: tl.tensor, config: tl.constexpr) -> tl.tuple:
    """All of a block's loads, issued before any is used."""
    batch = ()
    for load in tl.static_range(config.loads):
        offset, is_there = batch_place(load, vectors, config)
        batch += (tl.load(start + offset, is_there, other=float("-inf")),)  # type: ignore[assignment]
    return batch

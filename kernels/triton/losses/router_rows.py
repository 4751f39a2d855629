"""Tiles of [tokens, experts] logits: loading, scoring and top-k."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

SOFTMAX, SIGMOID = tl.constexpr(0), tl.constexpr(1)  # the third is sqrt(softplus)


@triton.constexpr_function
def tile_width(experts: int) -> int:
    return triton.next_power_of_2(experts)


@triton.constexpr_function
def tile_rows(experts: int, threads: int) -> int:
    """Gives each thread 8 logits, or 4 where narrow loads would spread them over many tokens."""
    return (4 if experts % 4 else 8) * threads // max(8, triton.next_power_of_2(experts))


@triton.jit
def valid_tokens(valid: "tl.tensor | None", token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    is_valid = token < tokens
    if valid is not None:
        is_valid &= tl.load(valid + token, is_valid, other=0) != 0
    return is_valid


@triton.jit
def repeated(
    values: tl.tensor, valid: "tl.tensor | None", token: tl.tensor, is_valid: tl.tensor
) -> tl.tensor:
    """Each token's row, times how often it counts, which an integer `valid` says."""
    if valid is not None:  # noqa: SIM102, as Triton evaluates both sides of `and`
        if valid.dtype.element_ty.primitive_bitwidth > 8:
            values *= tl.load(valid + token, is_valid, other=0).to(values.dtype)[:, None]
    return values


@triton.jit
def load_logits(
    logits: tl.tensor, token: tl.tensor, is_valid: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """A token that is not valid is not read. Padding is -inf, which scores 0 by every function."""
    expert = tl.arange(0, tile_width(EXPERTS))[None, :]
    is_logit = is_valid[:, None] & (expert < EXPERTS)
    x = tl.load(logits + token[:, None] * EXPERTS + expert, is_logit, other=0.0)
    return tl.where(expert < EXPERTS, x.to(tl.float32), float("-inf"))


@triton.jit
def softmax_and_logsumexp(x: tl.tensor, largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    unscaled = tl.exp(x - largest)
    denominator = tl.sum(unscaled, 1, keep_dims=True)
    return unscaled * (1.0 / denominator), largest + tl.log(denominator)


@triton.jit
def scores_of(
    x: tl.tensor, SCORE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Scores a / sum(a), slopes d log(a) / dx, softmax and logsumexp. What is unused is dropped.

    Every a is computed already divided by a common factor that brings the largest near 1, so the
    sum cannot underflow however small the logits are.
    """
    largest = tl.max(x, 1, keep_dims=True)
    softmax, logsumexp = softmax_and_logsumexp(x, largest)
    if SCORE == SOFTMAX:
        score, slope = softmax, 1.0
    else:
        decay = tl.exp(-tl.abs(x))
        exponent = tl.minimum(x, 0.0) - tl.minimum(largest, 0.0)
        if SCORE == SIGMOID:
            upper = 1.0 / (1.0 + decay)  # sigmoid(|x|)
            score = tl.exp(exponent) * upper
            slope = tl.where(x > 0, decay * upper, upper)
        else:
            # softplus(x) = exp(min(x, 0)) * rest, and rest tends to 1 as x falls.
            tail = libdevice.log1p(decay)
            rest = tl.where(x < 0, tl.where(decay > 2.0**-24, tail / decay, 1.0), x + tail)
            score = tl.exp(0.5 * exponent) * tl.sqrt(rest)
            slope = 0.5 / ((1.0 + decay) * rest)
        score *= 1.0 / tl.sum(score, 1, keep_dims=True)
    return score, slope, softmax, logsumexp


@triton.constexpr_function
def index_mask(experts: int) -> int:
    return triton.next_power_of_2(experts) - 1


@triton.jit
def _keys(x: tl.tensor, KEY: tl.constexpr, EXPERTS: tl.constexpr) -> tl.tensor:
    """A logit's bits, made to sort as unsigned integers, above its expert's inverted index.

    So no two keys are equal. A 32-bit key has room for a whole 16-bit logit, but an fp32 logit
    gives up its last bits to the index.
    """
    tl.static_assert(EXPERTS <= 2**13, "a float holds a float16 value above its last 13 bits")
    x = tl.minimum(tl.where(x == 0, 0.0, x), float("inf"))  # -0 ties with +0, and NaN with inf
    bits = x.to(tl.int32, bitcast=True)
    sortable = (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True).to(KEY)
    if KEY.primitive_bitwidth == 64:
        sortable <<= 32
    expert = tl.arange(0, tile_width(EXPERTS))[None, :]
    return tl.where(expert < EXPERTS, (sortable | index_mask(EXPERTS)) ^ expert.to(KEY), 0)


@triton.jit
def _key_after(keys: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Each row's largest key below `last`; after 0, its largest.

    Subtracting `last` wraps the keys below it to the top of the range, in their order, so nothing
    needs to be struck out.
    """
    return last + tl.max(keys - last, 1, keep_dims=True)


@triton.jit
def _kth_key(keys: tl.tensor, k: tl.tensor) -> tl.tensor:
    last = tl.zeros([keys.shape[0], 1], keys.dtype)
    for _ in range(k.to(tl.int32)):
        last = _key_after(keys, last)
    return last


@triton.jit
def is_top_expert(
    x: tl.tensor, is_valid: tl.tensor, topk: tl.tensor, DTYPE: tl.constexpr, EXPERTS: tl.constexpr
) -> tl.tensor:
    """Marks each valid token's top k logits, which had this dtype.

    A tie goes to the lower index, and a NaN of either sign ranks as +inf.
    """
    keys = _keys(x, tl.uint32, EXPERTS)
    last_chosen = _kth_key(keys, topk)
    is_top = keys >= last_chosen
    if DTYPE.primitive_bitwidth == 32:
        # Short keys choose rightly unless the last logit to be chosen and the first to be left out
        # differ only in the bits that their keys lack.
        is_close = (last_chosen ^ _key_after(keys, last_chosen)) <= index_mask(EXPERTS)
        if tl.max((is_close & is_valid[:, None]).to(tl.int32)):
            whole_keys = _keys(x, tl.uint64, EXPERTS)
            is_top = whole_keys >= _kth_key(whole_keys, topk)
    return is_top & is_valid[:, None]

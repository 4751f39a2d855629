"""The number format behind `ExactSum`, and its arithmetic in torch operators.

A finite fp32 value with exponent field e is a 24-bit integer times 2^(e - 150). Shifted left by
e % 16, that integer is a whole number of units of bin e // 16, and is below 2^39. So an int64 bin
holds the exact sum of 2^23 terms.

Bins are short-lived. They are flushed into digits: the low 16 bits of a bin go to its own digit
and the rest to the next, which adds less than 2^24 per term to any digit. So int64 digits hold
2^39 terms, however those were split among flushes and ranks.

A column's state is its digits, then two counters: one that is not zero if a term was +inf, and one
for -inf. A NaN counts as both, since that is what their sum gives. States add as plain integers.
"""

import torch
from torch import Tensor

DIGIT_BITS = 16
BINS = 256 // DIGIT_BITS
DIGITS = BINS + 1
PLANES = DIGITS + 2  # a state has shape (PLANES, columns)
MAX_ROWS_PER_FLUSH = 2**23

_UNIT_EXPONENT = -150  # of digit 0
_DIGIT_MASK = 2**DIGIT_BITS - 1
_ELEMENTS_AT_ONCE = 2**22  # bounds the int64 temporaries, and is below MAX_ROWS_PER_FLUSH


def add_terms(state: Tensor, terms: Tensor) -> None:
    """Adds each column of an fp32 matrix to that column of the state."""
    for part in terms.split(max(1, _ELEMENTS_AT_ONCE // terms.shape[1])):
        bins = _binned(part)
        state[:BINS] += bins & _DIGIT_MASK
        state[1:DIGITS] += bins >> DIGIT_BITS
        state[DIGITS:] += torch.stack([~(part < torch.inf), ~(part > -torch.inf)]).any(1)


def rounded(state: Tensor) -> Tensor:
    """Each column's sum, rounded once to fp32: to nearest, ties to even."""
    # Carries are propagated for the sum and for its negation. The one that is not negative counts.
    both = _carried(torch.stack([state[:DIGITS], -state[:DIGITS]], 1))
    is_negative = both[-1, 0] < 0
    magnitude = _nearest_float(torch.where(is_negative, both[:, 1], both[:, 0]))
    finite = torch.where(is_negative, -magnitude, magnitude)
    has_plus_inf, has_minus_inf = state[DIGITS:] != 0
    not_finite = (has_plus_inf.float() - has_minus_inf.float()) * torch.inf  # NaN if both
    return torch.where(has_plus_inf | has_minus_inf, not_finite, finite)


def _binned(terms: Tensor) -> Tensor:
    """A term that is not finite adds a meaningless number, which its counter overrules."""
    bits = terms.view(torch.int32).long()
    exponent, fraction = bits >> 23 & 0xFF, bits & 0x7FFFFF
    # A subnormal has no leading one, and the scale of exponent 1.
    mantissa = torch.where(exponent == 0, 2 * fraction, fraction | 0x800000)
    units = torch.where(bits < 0, -mantissa, mantissa) * (1 << exponent % DIGIT_BITS)
    return bits.new_zeros(BINS, terms.shape[1]).scatter_add_(0, exponent // DIGIT_BITS, units)


def _carried(digits: Tensor) -> Tensor:
    """The same number with one more digit, in which all but the last lie in [0, 2^16)."""
    with_carries = [digits[0]]
    for digit in digits[1:]:
        with_carries.append(digit + (with_carries[-1] >> DIGIT_BITS))
    return torch.cat(
        [torch.stack(with_carries) & _DIGIT_MASK, with_carries[-1][None] >> DIGIT_BITS]
    )


def _nearest_float(digits: Tensor) -> Tensor:
    """Rounds carried digits whose number is not negative."""
    # Anything above 2^6 in the last digit is beyond fp32's range already.
    digits = digits.clamp(max=_DIGIT_MASK)
    places = torch.arange(len(digits), device=digits.device)[:, None]
    lowest_kept = ((places * (digits != 0)).amax(0) - 2).clamp(min=0)

    # The three leading digits hold 33 bits or more. One further bit stands for all that lies below,
    # which is enough to round as the whole number would, and float64 holds the result exactly.
    leading = (digits.gather(0, lowest_kept + places[:3]) << DIGIT_BITS * places[:3]).sum(0)
    has_remainder = ((digits != 0) & (places < lowest_kept)).any(0)
    exponent = DIGIT_BITS * lowest_kept + _UNIT_EXPONENT - 1
    power_of_two = (exponent + 1023 << 52).view(torch.float64)
    return ((2 * leading + has_remainder).double() * power_of_two).float()

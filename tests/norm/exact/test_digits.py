"""The number format alone, on the CPU, against rational arithmetic."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytriton_ops.norm.exact import digits
from tests.norm.exact.rational import correctly_rounded_sums, wild
from tests.support.accuracy import assert_same_bits


def state_of(terms):
    state = torch.zeros(digits.PLANES, terms.shape[1], dtype=torch.int64)
    digits.add_terms(state, terms)
    return state


FLOATS = st.floats(width=32, allow_nan=False, allow_infinity=False)


@settings(max_examples=200)
@given(kept=st.lists(FLOATS, min_size=1, max_size=6), cancelled=st.lists(FLOATS, max_size=3))
def test_any_floats_are_summed_with_one_rounding(kept, cancelled):
    terms = torch.tensor([*cancelled, *kept, *(-value for value in cancelled)])[:, None]
    assert_same_bits(digits.rounded(state_of(terms)), correctly_rounded_sums(terms))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("last_bit", [0, 1])
@pytest.mark.parametrize("nudge", [-1, 0, 1])
def test_ties_and_their_neighbours_at_every_exponent(sign, last_bit, nudge):
    ulp = 2.0 ** torch.arange(-147, 105).double()
    terms = sign * torch.stack([(2**24 - 2 + last_bit) * ulp, ulp / 2, 0 * ulp + nudge * 2.0**-149])
    rounds_up = nudge > 0 or (nudge == 0 and last_bit)
    expected = (terms[0] + sign * rounds_up * ulp).float()
    assert_same_bits(digits.rounded(state_of(terms.float())), expected)
    assert_same_bits(correctly_rounded_sums(terms), expected)


def test_more_rows_than_are_binned_at_once(monkeypatch):
    monkeypatch.setattr(digits, "_ELEMENTS_AT_ONCE", 500)
    terms = wild(100)
    assert_same_bits(digits.rounded(state_of(terms)), correctly_rounded_sums(terms))


@pytest.mark.parametrize("rows", [2**32, 2**39])
def test_the_largest_mantissas_do_not_overflow_when_each_row_is_flushed_alone(rows):
    largest = (2**24 - 1) * 2.0 ** torch.arange(-149, 105).double()
    terms = torch.cat([largest, -largest]).float()[None]
    state = state_of(terms)
    assert int(state.abs().max()) * rows < 2**63
    assert_same_bits(digits.rounded(state * rows), correctly_rounded_sums(terms, rows))

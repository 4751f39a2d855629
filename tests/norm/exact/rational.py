"""Exact sums in Python's own integers, and the inputs that are hard for a float sum."""

import math
from fractions import Fraction

import torch

from pytriton_ops import ExactSum, rms_norm_backward
from tests.support.accuracy import assert_same_bits

HIDDEN = 72  # one full strip of columns and a part of another
LARGEST = torch.finfo(torch.float32).max
SMALLEST = 2.0**-149


def nearest_float32(value: Fraction) -> float:
    units = value / Fraction(SMALLEST)
    step = 2 ** max(int(abs(units)).bit_length() - 24, 0)
    result = round(units / step) * step * SMALLEST  # a Fraction rounds ties to even
    return result if abs(result) <= LARGEST else math.copysign(math.inf, result)


def correctly_rounded_sums(terms, repeats=1):
    """Of the columns of a matrix of finite fp32 terms."""
    columns = (terms.cpu().double() * 2.0**149).T.tolist()
    sums = [Fraction(repeats * sum(map(int, column)), 2**149) for column in columns]
    return torch.tensor([nearest_float32(total) for total in sums], dtype=torch.float32)


def terms_of(dy, x, rstd, is_rounded=False):
    """Single fp32 products are the same on every device."""
    xhat = x.detach().cpu().float() * rstd.cpu()[..., None]
    if is_rounded:
        xhat = xhat.to(x.dtype).float()
    return (dy.cpu().float() * xhat).flatten(0, -2)


def wild(rows, hidden=HIDDEN, *, lowest=-149, highest=120, seed=0):
    """Each column has a range of exponents of its own, and in odd ones the large terms cancel."""
    generator = torch.Generator().manual_seed(seed)
    ends = torch.randint(lowest, highest, (2, hidden), generator=generator).double()
    exponents = torch.lerp(*ends, torch.rand(rows, hidden, generator=generator).double()).floor()
    values = (torch.randn(rows, hidden, generator=generator) * 2**exponents).float()
    pairs = rows // 3
    values = values.gather(0, values.abs().argsort(0, descending=True))
    values[1 : 2 * pairs : 2, 1::2] = -values[0 : 2 * pairs : 2, 1::2]
    return values[torch.randperm(rows, generator=generator)]


def sum_as_terms(terms, backend, total=None):
    """With x = rstd = 1, the terms are dy itself."""
    dy = terms.cuda()
    total = total or ExactSum(dy.shape[1], device="cuda")
    x, rstd, weight = torch.ones_like(dy), dy.new_ones(len(dy)), dy.new_ones(dy.shape[1])
    rms_norm_backward(dy, x, rstd, weight, weight_grad_into=total, backend=backend)
    return total


def assert_correctly_rounded(actual, terms):
    expected = correctly_rounded_sums(terms)
    assert expected.any()
    assert_same_bits(actual.flatten(), expected)

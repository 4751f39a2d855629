// Small helpers on single numbers.
#pragma once

#include "common/types.cuh"

DEVICE float not_a_number() { return __uint_as_float(0x7fc00000u); }
DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

// A count as a denominator. Where it is zero so is the numerator, and the quotient should be too.
DEVICE float at_least_one(i64 count) { return to_float(max(count, i64{1})); }

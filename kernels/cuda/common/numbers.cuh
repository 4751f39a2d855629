// Small helpers on single numbers.
#pragma once

#include "common/types.cuh"

DEVICE float not_a_number() { return __uint_as_float(0x7fc00000u); }
DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

// A count as a denominator. Where it is zero so is the numerator, and the quotient should be too.
DEVICE float at_least_one(i64 count) { return to_float(max(count, i64{1})); }

// A float argument. One that changes from one compiled step to the next lies in device memory, so
// a dependent launch converts it only after its wait.
template <bool kOnDevice>
struct Number {
  float value;
  DEVICE operator float() const { return value; }
};
template <>
struct Number<true> {
  const double* address;
  DEVICE operator float() const { return static_cast<float>(*address); }
};

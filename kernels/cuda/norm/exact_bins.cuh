// Adds fp32 terms exactly, as integers. pytriton_ops/norm/exact/digits.py describes the format.
#pragma once

#include "common/types.cuh"
#include "config.cuh"

constexpr int kDigitBits = 16;
constexpr int kBins = 256 / kDigitBits;
constexpr int kPlusInfPlane = kBins + 1, kMinusInfPlane = kBins + 2;

// A term's bin is the top four bits of its exponent. They are left where they are in the float,
// from where one instruction gives the bin's address and another gives its scale.
constexpr int kBinShift = 27;
DEVICE u32 bin_bits_of(float term) { return __float_as_uint(term) & (kBins - 1) << kBinShift; }

// term * 2^(150 - 16 * bin), in two exact steps since no float holds 2^150. That is a whole number
// below 2^39, unless the term is infinite or NaN, which it then stays.
DEVICE float units_of(float term) {
  return term * __uint_as_float((254 << 23) - bin_bits_of(term)) * 0x1p23f;
}

// One column of an ExactSum. Integer atomics give the same result in any order.
struct ExactColumn {
  i64* planes;

  DEVICE void add(int plane, i64 value) const {
    if (value != 0) atomicAdd(reinterpret_cast<u64*>(planes + plane * kPlaneStride), u64(value));
  }

  // A float sum of units cannot overflow. So it is infinite only if a term was, and NaN only if a
  // term was NaN or the terms held both infinities.
  DEVICE void flush_infinities(float sum_of_units) const {
    const float infinity = __int_as_float(0x7f800000);
    add(kPlusInfPlane, !(sum_of_units < infinity));
    add(kMinusInfPlane, !(sum_of_units > -infinity));
  }

  // A bin's low bits go to its own digit, and the rest to the next.
  template <class ReadBin>
  DEVICE void flush_bins(ReadBin read_bin) const {
    i64 carry = 0;
#pragma unroll 4
    for (int bin = 0; bin < kBins; ++bin) {
      const i64 sum = read_bin(bin);
      add(bin, carry + (sum & ((1 << kDigitBits) - 1)));
      carry = sum >> kDigitBits;
    }
    add(kBins, carry);
  }
};

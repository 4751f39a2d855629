// Adds fp32 terms exactly, as integers. pytriton_ops/norm/exact/digits.py describes the format.
#pragma once

#include "common/types.cuh"
#include "config.cuh"

constexpr int kDigitBits = 16;
constexpr int kBins = 256 / kDigitBits;
constexpr int kPlusInfPlane = kBins + 1, kMinusInfPlane = kBins + 2;

// The top four bits of the exponent.
DEVICE u32 bin_of(float term) { return __float_as_uint(term) >> 27 & (kBins - 1); }

// term * 2^(150 - 16 * bin), in two exact steps since no float holds 2^150. A term that is not
// finite gives a meaningless number, so the type is one whose sums may wrap.
DEVICE u64 units_of(float term) {
  const float scale = __uint_as_float((254 - kDigitBits * bin_of(term)) << 23);
  return __float2ll_rz(term * scale * 0x1p23f);
}

// Whether any term was +inf, or -inf. A NaN is both.
struct NonFinite {
  bool has_plus_inf = false, has_minus_inf = false;

  DEVICE void note(float term) {
    const float infinity = __int_as_float(0x7f800000);
    has_plus_inf |= !(term < infinity);
    has_minus_inf |= !(term > -infinity);
  }
};

// One column of an ExactSum. Integer atomics give the same result in any order.
struct ExactColumn {
  i64* planes;

  DEVICE void add(int plane, i64 value) const {
    if (value != 0) atomicAdd(reinterpret_cast<u64*>(planes + plane * kHidden), u64(value));
  }

  DEVICE void flush(const NonFinite& seen) const {
    add(kPlusInfPlane, seen.has_plus_inf);
    add(kMinusInfPlane, seen.has_minus_inf);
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

// How each recipe makes a scale from the largest magnitude (the amax), and where it stores it.
//
// kSpan values share a scale: 128, 32 for MXFP8, or 0 for the whole tensor. They lie along a line,
// which is a row in the rowwise copy and a column in the other.
#pragma once

#include "common/numbers.cuh"
#include "config.cuh"

constexpr float kLargest = kLargestFp8;
constexpr u32 kExponentMask = 0x7f800000;  // and the bits of infinity
constexpr u32 kHalfOfSmallestNormal = 0x00400000;

struct Scale {
  float factor;
  ScaleInv inverse;  // as it is stored
};

struct ScaleLimits {
  float amax_epsilon;
  float largest_scale;  // stands in for one that overflows
};

// NaN wins, so that a block that holds one gets the recipe's scale for NaN.
DEVICE float larger_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Over groups of kLanes lanes that lie kStride apart. The whole warp must call it.
template <int kLanes, int kStride = 1>
DEVICE float warp_larger_or_nan(float value) {
#pragma unroll
  for (int distance = kLanes * kStride / 2; distance >= kStride; distance /= 2) {
    value = larger_or_nan(value, __shfl_xor_sync(0xffffffffu, value, distance));
  }
  return value;
}

// 1 / 2^k from the bits of 2^k. That of 2^127 is subnormal.
DEVICE float inverse_power_of_two(u32 bits) {
  return __uint_as_float(max(2 * __float_as_uint(1) - bits, kHalfOfSmallestNormal));
}

// The stored byte is the biased exponent of amax / kLargest, rounded up.
DEVICE Scale mxfp8_scale(float amax) {
  const u32 ratio = __float_as_uint(amax * (1 / kLargest));
  const u32 exponent = ratio <= kHalfOfSmallestNormal ? 0 : min((ratio + 0x7fffff) >> 23, 254u);
  if (amax != amax) return {not_a_number(), ScaleInv(255)};
  return {inverse_power_of_two(exponent << 23), ScaleInv(exponent)};
}

// kLargest / amax, or 1 where that says nothing.
DEVICE Scale float_scale(float amax, ScaleLimits limits) {
  amax = larger_or_nan(amax, limits.amax_epsilon);
  const bool is_usable = amax > 0 && amax < __uint_as_float(kExponentMask);
  if constexpr (kPowerOfTwoScales) {
    // The difference of two floats' bits has the exponent of their quotient, so nothing divides.
    u32 bits = __float_as_uint(kLargest) + __float_as_uint(1) - __float_as_uint(amax);
    if (bits >= kExponentMask) bits = __float_as_uint(limits.largest_scale);
    bits = is_usable ? bits & kExponentMask : __float_as_uint(1);
    return {__uint_as_float(bits), ScaleInv(inverse_power_of_two(bits))};
  } else {
    float factor = is_usable ? __fdiv_rn(kLargest, amax) : 1;
    if (__float_as_uint(factor) == kExponentMask) factor = limits.largest_scale;
    return {factor, ScaleInv(__frcp_rn(factor))};
  }
}

DEVICE Scale scale_for(float amax, ScaleLimits limits) {
  return kMxfp8 ? mxfp8_scale(amax) : float_scale(amax, limits);
}

DEVICE u64 round_up(u64 size, u32 multiple) { return (size + multiple - 1) / multiple * multiple; }

// The scales of `lines` lines of `length` values each. Their array is padded with zeros.
template <bool kLinesAreColumns>
struct BlockScales {
  ScaleInv* array;
  u64 lines, length;

  DEVICE u64 padded_lines() const { return round_up(lines, kMxfp8 ? 128 : 4); }
  DEVICE u64 padded_blocks() const { return round_up(length, 128) / (kMxfp8 ? 32 : 128); }

  // A position in the padding gets 0, and one beyond that gets nothing.
  DEVICE void store(u64 line, u64 block, ScaleInv value) const {
    if (line < padded_lines() && block < padded_blocks()) {
      array[offset(line, block)] = line < lines && block * kSpan < length ? value : 0;
    }
  }

  DEVICE u64 offset(u64 line, u64 block) const {
    if constexpr (kSwizzledScales) {
      const u64 tile = line / 128 * (padded_blocks() / 4) + block / 4;
      return tile * 512 + line % 32 * 16 + line % 128 / 32 * 4 + block % 4;
    } else {
      return kMxfp8 && !kLinesAreColumns ? line * padded_blocks() + block
                                         : block * padded_lines() + line;
    }
  }
};

// Sums across the lanes of a warp, in a fixed order. The whole warp must call them.
#pragma once

#include "common/types.cuh"

constexpr u32 kAllLanes = 0xffffffffu;

// Sums over groups of kLanes lanes that lie kStride apart. Each of them gets the same bits.
template <int kLanes = kWarpSize, int kStride = 1, class T>
DEVICE T warp_sum(T value) {
  static_assert((kLanes & (kLanes - 1)) == 0 && kLanes * kStride <= kWarpSize);
#pragma unroll
  for (int distance = kLanes * kStride / 2; distance >= kStride; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Sums across a block, in a fixed order. The whole block must call them, and all get the sum.
#pragma once

#include "common/warp.cuh"
#include "config.cuh"

constexpr int kWarps = kThreads / kWarpSize;

template <class T>
DEVICE T block_sum(T value) {
  __shared__ T warp_sums[kWarps];
  value = warp_sum(value);
  if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = warp_sum<kWarps>(warp_sums[threadIdx.x % kWarps]);
  __syncthreads();  // the next call writes the same slots
  return value;
}

// The sum of `count` values.
template <class Sum, class T>
DEVICE Sum block_sum_of(const T* values, i64 count) {
  Sum sum = 0;
#pragma unroll 1
  for (i64 i = threadIdx.x; i < count; i += kThreads) sum += values[i];
  return block_sum(sum);
}

// For loops in which the whole grid strides over one range.
DEVICE i64 grid_thread() { return i64{blockIdx.x} * kThreads + threadIdx.x; }
DEVICE i64 grid_threads() { return i64{gridDim.x} * kThreads; }

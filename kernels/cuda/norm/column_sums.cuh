// Sums chunks down their columns, across the threads of a block, in a fixed order.
#pragma once

#include "common/warp.cuh"
#include "norm/chunk.cuh"

// The block's threads lie in lines of kLineThreads, and each holds kCount interleaved chunks.
template <int kLineThreads, int kCount>
struct ColumnSums {
  static constexpr int kColumns = kLineThreads * kCount * kChunk;
  // Lines within a warp are first summed by shuffles, which leaves one line per pack.
  static constexpr int kPackThreads = kLineThreads < kWarpSize ? kWarpSize : kLineThreads;
  static constexpr int kPacks = kThreads / kPackThreads;

  alignas(16) float at[kPacks][kColumns];

  // The whole block must call this, on shared memory. It calls `use(column, sum)` for each column.
  template <class Use>
  DEVICE void reduce(Floats (&chunks)[kCount], Use use) {
    const int rank = threadIdx.x % kPackThreads;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kLineThreads < kWarpSize) {
#pragma unroll
        for (float& sum : chunks[i].at) sum = warp_sum<kWarpSize / kLineThreads, kLineThreads>(sum);
      }
      if (rank < kLineThreads) {
        float* line = at[threadIdx.x / kPackThreads] + (i * kLineThreads + rank) * kChunk;
#pragma unroll
        for (int j = 0; j < kChunk; ++j) line[j] = chunks[i].at[j];
      }
    }
    __syncthreads();
#pragma unroll
    for (int first = 0; first < kColumns; first += kThreads) {
      const int column = first + threadIdx.x;
      if (first + kThreads > kColumns && column >= kColumns) break;
      float sum = at[0][column];
#pragma unroll
      for (int pack = 1; pack < kPacks; ++pack) sum += at[pack][column];
      use(column, sum);
    }
  }
};

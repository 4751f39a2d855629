// The kRowThreads threads that share a row, and the sum across them.
//
// The team's size follows from the row's width alone. Thread t owns chunks t, t + kRowThreads, and
// so on, and sums them in that order. So a row's bits depend on neither its batch nor its layout.
// A thread holds kChunks chunks at a time; a row too wide for that takes kSlabs such rounds.
#pragma once

#include "common/warp.cuh"
#include "norm/chunk.cuh"

constexpr int kTeams = kThreads / kRowThreads;
constexpr int kTeamWarps = ceil_div(kRowThreads, kWarpSize);
constexpr int kTeamColumns = kRowThreads * kChunk;
constexpr float kOneOverHidden = 1.0 / kHidden;

static_assert(kThreads % kRowThreads == 0 && kThreads % kWarpSize == 0);
static_assert(kRowThreads % kWarpSize == 0 || kWarpSize % kRowThreads == 0);
static_assert(kSlabs * kChunks * kTeamColumns >= kHidden);

DEVICE int team() { return kTeams == 1 ? 0 : threadIdx.x / kRowThreads; }
DEVICE u32 rank_in_team() { return kTeams == 1 ? threadIdx.x : threadIdx.x % kRowThreads; }

// This thread's chunk number `index`. Where that is a constant, most bounds checks fold away.
DEVICE ChunkPosition own_chunk(int index) {
  const int column = index * kTeamColumns + rank_in_team() * kChunk;
  return {column, (index + 1) * kTeamColumns <= kHidden || column < kHidden};
}

DEVICE float dot(const Floats& a, const Floats& b) {
  float sum = a.at[0] * b.at[0];
#pragma unroll
  for (int i = 1; i < kChunk; ++i) sum = fmaf(a.at[i], b.at[i], sum);
  return sum;
}

struct alignas(16) WarpSums {
  float at[kTeams][kTeamWarps];
};

// Turns each thread's sums over kRows rows into the rows' means, with one barrier. The whole block
// must call this. `scratch` has kRows entries, which are in use until the block's next barrier.
template <int kRows>
DEVICE void row_means(float (&sums)[kRows], WarpSums* scratch) {
#pragma unroll
  for (float& sum : sums) sum = warp_sum<smaller(kRowThreads, kWarpSize)>(sum);
  if constexpr (kTeamWarps > 1) {
    if (threadIdx.x % kWarpSize == 0) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) scratch[i].at[team()][rank_in_team() / kWarpSize] = sums[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float* of_warps = scratch[i].at[team()];
      sums[i] = of_warps[0];
#pragma unroll
      for (int warp = 1; warp < kTeamWarps; ++warp) sums[i] += of_warps[warp];
    }
  }
#pragma unroll
  for (float& sum : sums) sum *= kOneOverHidden;
}

DEVICE float row_mean(float sum, WarpSums& scratch) {
  float sums[1] = {sum};
  row_means(sums, &scratch);
  return sums[0];
}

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

// This thread's chunk number `index`. Where that is a constant, most bounds checks fold away.
DEVICE ChunkPosition own_chunk(int index) {
  const int rank = kTeams == 1 ? threadIdx.x : threadIdx.x % kRowThreads;
  const int column = index * kTeamColumns + rank * kChunk;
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

// The whole block must call this. `scratch` is in use until the block's next barrier.
DEVICE float row_mean(float sum, WarpSums& scratch) {
  sum = warp_sum<smaller(kRowThreads, kWarpSize)>(sum);
  if constexpr (kTeamWarps > 1) {
    float* sums = scratch.at[team()];
    if (threadIdx.x % kWarpSize == 0) sums[threadIdx.x % kRowThreads / kWarpSize] = sum;
    __syncthreads();
    sum = sums[0];
#pragma unroll
    for (int warp = 1; warp < kTeamWarps; ++warp) sum += sums[warp];
  }
  return sum * kOneOverHidden;
}

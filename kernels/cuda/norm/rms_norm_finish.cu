// Sums the backward's partial weight gradients, in a fixed order.
//
// A block takes 32 columns, one for each lane, and its warps share the partial rows.
#include "common/dependent_launch.cuh"
#include "norm/weight_gradient.cuh"

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kLoadsInFlight = 160 / kWarps;  // so that one round trip covers 160 SMs

extern "C" __global__ void __launch_bounds__(kThreads)
    rms_norm_finish(const float* partials, DWeight* dweight, i64 partial_rows) {
  __shared__ float warp_sums[kWarps][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int column = blockIdx.x * kWarpSize + lane;
  const int rows = column < kHidden ? partial_rows : 0;
  wait_for_previous_kernel();
  if constexpr (kLaunchesDependents) launch_dependents();

  // The buffer is read with the partial sums, so that it costs no second trip to memory.
  const bool writes = warp == 0 && column < kHidden;
  const float earlier = writes ? earlier_dweight(dweight, column) : 0;

  float sum = 0;
#pragma unroll 1
  for (int first = warp; first < rows; first += kLoadsInFlight * kWarps) {
    float terms[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int row = first + i * kWarps;
      terms[i] = row < rows ? partials[row * kHidden + column] : 0;
    }
#pragma unroll
    for (float term : terms) sum += term;
  }
  warp_sums[warp][lane] = sum;
  __syncthreads();

  if (writes) {
#pragma unroll
    for (int other = 1; other < kWarps; ++other) sum += warp_sums[other][lane];
    write_dweight(dweight, column, sum, earlier);
  }
}

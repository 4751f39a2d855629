// Each block's part of the masked sum of one depth's losses. The grid is [parts, depth].
#include "common/dependent_launch.cuh"
#include "losses/mtp.cuh"

// One stacked tensor, or one for each depth.
struct Tensors {
  const Loss* at[kTensors];
};

extern "C" __global__ void __launch_bounds__(kThreads)
    mtp_sum(Tensors losses, const Mask* __restrict__ mask, i64 tokens, float* sums) {
  launch_dependents();
  const int depth = blockIdx.y;
  const Loss* own = kTensors == 1 ? losses.at[0] + depth * tokens : losses.at[0];
#pragma unroll  // a run-time index would put the pointers in local memory
  for (int i = 1; i < kTensors; ++i) own = i == depth ? losses.at[i] : own;

  float sum = 0.0f;
#pragma unroll 4
  for (i64 token = grid_thread(); token < tokens; token += grid_threads()) {
    sum += weighted(to_float(own[token]), mask[depth * tokens + token]);
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[depth * gridDim.x + blockIdx.x] = sum;
}

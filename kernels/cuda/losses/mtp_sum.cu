// Each block's part of the masked sum of one depth's losses. The grid is [parts, depth].
#include "common/dependent_launch.cuh"
#include "losses/mtp.cuh"

// Where each depth's losses start, in elements from the first: they may be separate tensors.
struct Offsets {
  i64 of_depth[kDepth];
};

extern "C" __global__ void __launch_bounds__(kThreads)
    mtp_sum(const Loss* __restrict__ losses, Offsets offsets, const bool* __restrict__ mask,
            i64 tokens, float* sums) {
  launch_dependents();
  const int depth = blockIdx.y;
  i64 offset = 0;
#pragma unroll  // a run-time index would put the offsets in local memory
  for (int i = 0; i < kDepth; ++i) offset = i == depth ? offsets.of_depth[i] : offset;

  float sum = 0.0f;
#pragma unroll 4
  for (i64 token = grid_thread(); token < tokens; token += grid_threads()) {
    const float loss = to_float(losses[offset + token]);
    sum += mask[depth * tokens + token] ? loss : 0.0f;
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[depth * gridDim.x + blockIdx.x] = sum;
}

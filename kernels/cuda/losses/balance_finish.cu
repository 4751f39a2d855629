// Adds up balance_sum's parts in a fixed order, scales, and rounds once.
#include "common/dependent_launch.cuh"
#include "losses/balance.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    balance_finish(const float* sums, i64 parts, const Total* total, Number<kFactorOnDevice> factor,
                   Prob* loss) {
  wait_for_previous_kernel();
  const float sum = block_sum_of<float>(sums, parts);
  if (threadIdx.x == 0) {
    const float scale = balance_scale(total, factor);
    *loss = from_float<Prob>(scale == 0.0f ? 0.0f : scale * sum);
  }
}

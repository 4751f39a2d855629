// Adds up mtp_sum's parts in a fixed order: each depth's mean, and the loss.
#include "common/dependent_launch.cuh"
#include "losses/mtp.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    mtp_finish(const float* sums, i64 parts, i64 depths, const Count* counts,
               const Count* main_count, Number<kFactorOnDevice> factor, float* loss, float* means) {
  wait_for_previous_kernel();
  float sum_of_means = 0.0f;
#pragma unroll 1
  for (i64 depth = 0; depth < depths; ++depth) {
    const float mean = block_sum_of<float>(sums + depth * parts, parts) / divisor_of(counts[depth]);
    if (threadIdx.x == 0) means[depth] = mean;
    sum_of_means += mean;
  }
  if (threadIdx.x == 0) *loss = factor_with(main_count, factor) * sum_of_means;
}

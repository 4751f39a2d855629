// The gradient of the per-token losses: one value per depth, times the mask.
#include "losses/mtp.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    mtp_backward(const float* __restrict__ loss_grad, const Mask* __restrict__ mask, i64 tokens,
                 const Count* __restrict__ counts, const Count* __restrict__ main_count,
                 Number<kFactorOnDevice> factor, Loss* __restrict__ losses_grad) {
  const int depth = blockIdx.y;
  const Count count = counts[depth];
  const float grad = *loss_grad * factor_with(main_count, factor) / divisor_of(count);
#pragma unroll 4
  for (i64 token = grid_thread(); token < tokens; token += grid_threads()) {
    const i64 at = depth * tokens + token;
    // Malformed boundaries mask everything out, yet a loss scaler should see their NaN.
    losses_grad[at] = from_float<Loss>(is_malformed(count) ? grad : weighted(grad, mask[at]));
  }
}

// Fills every row of the gradient with scale * counts.
#include "losses/balance.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    balance_backward(const Prob* __restrict__ loss_grad, const Count* __restrict__ counts, i64 rows,
                     i64 columns, const Total* __restrict__ total, Number<kFactorOnDevice> factor,
                     Prob* __restrict__ probs_grad) {
  const Strip strip(rows, columns, kVector);
  const float scale = balance_scale(total, factor) * to_float(*loss_grad);
  float grad[kVector];
#pragma unroll
  for (int i = 0; i < kVector; ++i) grad[i] = scale * to_float(counts[strip.column + i]);
#pragma unroll 1
  for (i64 row = strip.first_row; row < rows; row += strip.row_step) {
    store_floats<kVector>(probs_grad + row * columns + strip.column, grad);
  }
}

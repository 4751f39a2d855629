// Each block's part of sum(probs[row, column] * counts[column]).
#include "common/dependent_launch.cuh"
#include "losses/balance.cuh"

constexpr int kLoadsInFlight = 4;

// Told how few blocks share an SM, the compiler does not delay loads to save registers.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    balance_sum(const Prob* __restrict__ probs, const Count* __restrict__ counts, i64 rows,
                i64 columns, float* sums) {
  launch_dependents();
  const Strip strip(rows, columns, kVector);
  Count weights[kVector];
#pragma unroll
  for (int i = 0; i < kVector; ++i) weights[i] = counts[strip.column + i];

  // Predicated loads can all be issued at once. Unrolling would leave an exit between each two.
  float column_sums[kVector] = {};
#pragma unroll 1
  for (i64 first = strip.first_row; first < rows; first += kLoadsInFlight * strip.row_step) {
    PackedVector<Prob, kVector> vectors[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const i64 row = first + i * strip.row_step;
      if (row < rows) vectors[i] = load_vector<kVector>(probs + row * columns + strip.column);
    }
#pragma unroll
    for (const auto& vector : vectors) {
      const auto values = vector.unpack();
#pragma unroll
      for (int i = 0; i < kVector; ++i) column_sums[i] += values.at[i];
    }
  }

  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kVector; ++i) sum = fmaf(column_sums[i], to_float(weights[i]), sum);
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

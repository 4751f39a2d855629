// Turns the per-sequence counts and sequence_weigh's sums into the losses and backward weights.
#include "common/block.cuh"
#include "common/dependent_launch.cuh"
#include "common/numbers.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    sequence_finish(const i64* counts, i64 sequences, const float* sums, i64 parts, i64 topk,
                    Number<kAuxCoeffOnDevice> aux_coeff, Number<kZCoeffOnDevice> z_coeff,
                    float* aux, float* z, float* weights) {
  wait_for_previous_kernel();
  const i64 cells = sequences * kExperts;
  const i64* const lengths = counts + cells;
  const float nan_if_bad_ids = lengths[sequences] == 0 ? 1.0f : not_a_number();

  i64 non_empty = 0;
  for (i64 id = threadIdx.x; id < sequences; id += kThreads) non_empty += lengths[id] > 0;
  const float per_sequence = aux_coeff * nan_if_bad_ids / at_least_one(topk * block_sum(non_empty));

  for (i64 cell = grid_thread(); cell < cells; cell += grid_threads()) {
    const i64 length = lengths[cell / kExperts];
    const float per_count = per_sequence / (at_least_one(length) * at_least_one(length));
    weights[cell] = per_count * to_float(kExperts * counts[cell] - topk * length);
  }
  if (blockIdx.x != 0) return;

  const i64 tokens = block_sum_of<i64>(lengths, sequences);
  const float weighed_sum = block_sum_of<float>(sums, parts);
  const float square_sum = block_sum_of<float>(sums + parts, parts);
  if (threadIdx.x == 0) {
    const float per_square = z_coeff * nan_if_bad_ids / at_least_one(tokens);
    *aux = per_sequence * kExperts * weighed_sum;
    *z = per_square * square_sum;
    weights[cells] = 2.0f * per_square;
  }
}

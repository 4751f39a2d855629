// Packs each label with its mask bit, and with its weight in a second word if it has one, so that
// one collective carries all. Also checks the document boundaries, and starts the counts: at 0, or
// if the boundaries are malformed at -1, which for sums of weights is NaN.
#include "common/block.cuh"
#include "common/numbers.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    mtp_pack(const Label* __restrict__ labels, i64 label_row_stride, i64 label_stride,
             const Mask* __restrict__ mask, i64 mask_row_stride, i64 mask_stride,
             i64 has_ignore_index, i64 ignore_index, i64 rows, i64 length,
             const Boundary* __restrict__ boundaries, i64 documents, i64 global_length, i64 granule,
             i64 depth, i64* words, Count* counts, int* malformed) {
  if (const i64 token = grid_thread(); token < rows * length) {
    const i64 row = token / length, column = token % length;
    const i64 label = labels[row * label_row_stride + column * label_stride];
    float weight = to_float(mask[row * mask_row_stride + column * mask_stride]);
    if (has_ignore_index && label == ignore_index) weight = 0.0f;
    words[token * (1 + kWeighted)] = 2 * label + (weight != 0.0f);
    if constexpr (kWeighted) words[token * 2 + 1] = __float_as_int(weight);
  }
  if (blockIdx.x != 0) return;

  int faults = 0;
  for (i64 document = threadIdx.x; document < documents; document += kThreads) {
    const i64 start = boundaries[document], end = boundaries[document + 1];
    faults += end < start || end % granule != 0 || (document == 0 && start != 0) ||
              (document == documents - 1 && end != global_length);
  }
  const bool is_malformed = block_sum(faults) != 0;
  const Count start = !is_malformed ? 0.0f : kWeighted ? not_a_number() : -1.0f;
  for (i64 shift = threadIdx.x; shift <= depth; shift += kThreads) counts[shift] = start;
  if (threadIdx.x == 0) *malformed = is_malformed;
}

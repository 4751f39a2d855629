// Packs each label with its mask bit, so that one collective carries both. Also checks the
// document boundaries, and starts the counts: at 0, or at -1 if the boundaries are malformed.
#include "common/block.cuh"
#include "common/numbers.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    mtp_pack(const Label* __restrict__ labels, i64 label_row_stride, i64 label_stride,
             const Mask* __restrict__ mask, i64 mask_row_stride, i64 mask_stride, i64 rows,
             i64 length, const Boundary* __restrict__ boundaries, i64 documents, i64 global_length,
             i64 granule, i64 depth, i64* words, i64* counts, int* malformed) {
  if (const i64 token = grid_thread(); token < rows * length) {
    const i64 row = token / length, column = token % length;
    const i64 label = labels[row * label_row_stride + column * label_stride];
    const bool is_valid = to_float(mask[row * mask_row_stride + column * mask_stride]) != 0.0f;
    words[token] = 2 * label + is_valid;
  }
  if (blockIdx.x != 0) return;

  int faults = 0;
  for (i64 document = threadIdx.x; document < documents; document += kThreads) {
    const i64 start = boundaries[document], end = boundaries[document + 1];
    faults += end < start || end % granule != 0 || (document == 0 && start != 0) ||
              (document == documents - 1 && end != global_length);
  }
  const bool is_malformed = block_sum(faults) != 0;
  for (i64 shift = threadIdx.x; shift <= depth; shift += kThreads) counts[shift] = -is_malformed;
  if (threadIdx.x == 0) *malformed = is_malformed;
}

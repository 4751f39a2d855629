// Delayed scaling's second copy: the bytes of the first, transposed.
#include "common/dependent_launch.cuh"
#include "quantized/patch.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    quantized_transpose(const Fp8* data, Fp8* columnwise_data, i64 rows) {
  const Patch patch = Patch::of_this_thread();
  wait_for_previous_kernel();
  PatchBytes bytes;
#pragma unroll
  for (int r = 0; r < kPatchRows; ++r) {
    const Fp8* row = data + (patch.first_row + r) * kHidden;
    bytes[r] = load<kOutputAlignment<Fp8>>(row, patch.in_row(r, rows));
  }
  store_transposed(columnwise_data, patch, rows, bytes);
}

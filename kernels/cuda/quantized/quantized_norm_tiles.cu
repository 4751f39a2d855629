// The copies whose scales depend on other rows: the columnwise copy of a block recipe, and both
// copies of current scaling. It makes y again from h and rstd, so y is never stored.
#include "common/dependent_launch.cuh"
#include "common/numbers.cuh"
#include "norm/row_address.cuh"
#include "quantized/cast.cuh"
#include "quantized/patch.cuh"
#include "quantized/scales.cuh"

using PatchOutput = Packed<Output>[kPatchRows];

// Makes and stores the scales of the tile's columns, and returns the factors of this thread's.
// The whole block must call it.
DEVICE Floats scale_columns(const PatchOutput& y, const Patch& patch, BlockScales<true> scales,
                            ScaleLimits limits) {
  constexpr int kWarps = kThreads / kWarpSize, kWarpRows = kTileRows / kWarps;
  constexpr int kBlockRows = kSpan ? kSpan : kTileRows;
  constexpr int kBlocks = kTileRows / kBlockRows, kWarpsPerBlock = kBlockRows / kWarpRows;
  struct alignas(16) OfColumns {
    float at[kTileColumns];
  };
  __shared__ OfColumns amax_of_warps[kWarps], factors_of_blocks[kBlocks];
  const int warp = threadIdx.x / kWarpSize, first_column = threadIdx.x % kPatchesAcross * kChunk;

  Floats amax = {};
#pragma unroll
  for (const auto& row : y) {
    const Floats values = row.unpack();
#pragma unroll
    for (int c = 0; c < kChunk; ++c) amax.at[c] = larger_or_nan(amax.at[c], fabsf(values.at[c]));
  }
#pragma unroll
  for (int c = 0; c < kChunk; ++c) {
    const float of_warp =
        warp_larger_or_nan<kWarpSize / kPatchesAcross, kPatchesAcross>(amax.at[c]);
    if (threadIdx.x % kWarpSize < kPatchesAcross)
      amax_of_warps[warp].at[first_column + c] = of_warp;
  }
  __syncthreads();

  // Each scale is made once, and neighbouring threads store neighbouring columns' scales.
#pragma unroll
  for (int round = 0; round < ceil_div(kBlocks * kTileColumns, kThreads); ++round) {
    const u32 index = round * kThreads + threadIdx.x;
    const u32 block = index / kTileColumns, column = index % kTileColumns;
    if (block >= kBlocks) break;
    float of_block = 0;
#pragma unroll
    for (int i = 0; i < kWarpsPerBlock; ++i) {
      of_block = larger_or_nan(of_block, amax_of_warps[block * kWarpsPerBlock + i].at[column]);
    }
    const Scale scale = scale_for(of_block, limits);
    factors_of_blocks[block].at[column] = scale.factor;
    scales.store(patch.tile_column + column, patch.tile_row / kBlockRows + block, scale.inverse);
  }
  __syncthreads();

  Floats factors;
#pragma unroll
  for (int c = 0; c < kChunk; ++c) {
    factors.at[c] = factors_of_blocks[warp / kWarpsPerBlock].at[first_column + c];
  }
  return factors;
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    quantized_norm_tiles(const Normalized* x, Strides x_strides, const Weight* weight,
                         const float* rstds, const float* amax, Fp8* data, Fp8* columnwise_data,
                         ScaleInv* scale_inv, Shape shape, i64 rows,
                         Number<kAmaxEpsilonOnDevice> amax_epsilon, float largest_scale) {
  const Patch patch = Patch::of_this_thread();
  wait_for_previous_kernel();
  const ScaleLimits limits = {amax_epsilon, largest_scale};

  Packed<Normalized> h[kPatchRows];
  float rstd[kPatchRows];
#pragma unroll
  for (int r = 0; r < kPatchRows; ++r) {
    const i64 row = patch.first_row + r;
    h[r] = load<kXAlignment>(RowIndex(row, shape).in(x, x_strides), patch.in_row(r, rows));
    rstd[r] = patch.has_row(r, rows) ? rstds[row] : 0;
  }
  const Floats gamma = gamma_of(load_weight(weight, patch.position));
  const float tensor_amax = kSpan ? 0 : *amax;
  PatchOutput y;
#pragma unroll
  for (int r = 0; r < kPatchRows; ++r) y[r] = output_of(h[r].unpack(), rstd[r], gamma);

  Floats factors;
  if constexpr (kSpan > 0) {
    factors = scale_columns(y, patch, {scale_inv, kHidden, u64(rows)}, limits);
  } else {
    const Scale scale = scale_for(tensor_amax, limits);
    if (blockIdx.x == 0 && threadIdx.x == 0) *scale_inv = scale.inverse;
#pragma unroll
    for (float& factor : factors.at) factor = scale.factor;
  }

  PatchBytes bytes;
#pragma unroll
  for (int r = 0; r < kPatchRows; ++r) bytes[r] = to_fp8(unpack_again(y[r]) * factors);
  if constexpr (kWritesRowwise) store_patch(data, patch, rows, bytes);
  if constexpr (kMxfp8) {
    store_patch(columnwise_data, patch, rows, bytes);
  } else if constexpr (kWritesColumnwise) {
    store_transposed(columnwise_data, patch, rows, bytes);
  }
}

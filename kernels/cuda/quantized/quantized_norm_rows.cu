// The norm's forward, with all of a recipe that one row allows in place of the store of y: the
// rowwise copy of delayed scaling or of a block recipe, and the amax of a per-tensor recipe.
//
// A row has the same team and order of summation as in rms_norm_forward, and so the same bits.
#include "common/dependent_launch.cuh"
#include "common/numbers.cuh"
#include "norm/row_address.cuh"
#include "norm/slabs.cuh"
#include "quantized/cast.cuh"
#include "quantized/scales.cuh"

// A block of kSpan values lies across neighbouring lanes. In a small team, each has several chunks.
constexpr int kSpanChunks = kSpan ? kSpan / kChunk : 1;
constexpr int kSpanLanes = smaller(kSpanChunks, kRowThreads);
constexpr int kChunksPerLane = kSpanChunks / kSpanLanes;
static_assert(kTeamRows == 1 && (kSlabs == 1 || kChunksPerLane == 1));

// Floats that are not negative are ordered like their bits. amax only ever rises, so a block that
// does not exceed an `earlier` reading of it need not queue for its one address.
DEVICE void raise_amax(float* amax, int earlier, float of_thread) {
  __shared__ int of_warps[kThreads / kWarpSize];
  const int of_warp = __reduce_max_sync(kAllLanes, __float_as_int(of_thread));
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = of_warp;
  __syncthreads();
  if (threadIdx.x < kWarpSize) {
    const int of_block = __reduce_max_sync(
        kAllLanes, threadIdx.x < kThreads / kWarpSize ? of_warps[threadIdx.x] : 0);
    if (threadIdx.x == 0 && of_block > earlier) atomicMax(reinterpret_cast<int*>(amax), of_block);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    quantized_norm_rows(const Input* x, Strides x_strides, const Residual* residual,
                        Strides residual_strides, const Weight* weight, const float* scale,
                        float* amax, Fp8* data, ScaleInv* scale_inv, float* rstd_out,
                        Normalized* sum_out, Shape shape, Number<kEpsOnDevice> eps,
                        Number<kAmaxEpsilonOnDevice> amax_epsilon, float largest_scale) {
  constexpr bool kHasBlocks = kSpan > 0 && kWritesRowwise, kIsDelayed = !kSpan && kWritesRowwise;
  __shared__ WarpSums scratch;
  if constexpr (kLaunchesDependents) launch_dependents();

  // A team past the end repeats the last row. It joins the barriers, and pads the scales.
  const i64 row = i64{blockIdx.x} * kTeams + team();
  const bool is_live = (kTeams == 1 && !kHasBlocks) || row < shape.rows;
  const RowIndex index(is_live ? row : shape.rows - 1, shape);
  const Row own[] = {{row, is_live, index.in(x, x_strides), index.in(residual, residual_strides)}};
  float factor = kIsDelayed ? *scale : 0;

  // The row's statistic.
  Slabs held;
  const auto& h = held.h[0];
  float squares = 0;
#pragma unroll 1
  for (int slab = 0; slab < kSlabs; ++slab) {
    held = load_slabs(own, slab);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      squares += dot(h[i].unpack(), h[i].unpack());
      const ChunkPosition position = own_chunk(slab * kChunks + i).only_if(kStoresSum && is_live);
      store(sum_out + row * kHidden, position, h[i]);
    }
  }
  const float rstd = rsqrtf(row_mean(squares, scratch) + eps);
  if (rank_in_team() == 0 && is_live) rstd_out[row] = rstd;
  if constexpr (kSpan > 0 && !kWritesRowwise) return;

  // Its output. The slab that was read last is still in registers.
  const BlockScales<false> scales = {scale_inv, u64(shape.rows), kHidden};
  const int earlier = !kSpan && threadIdx.x == 0 ? *reinterpret_cast<volatile int*>(amax) : 0;
  const ScaleLimits limits = {amax_epsilon, largest_scale};
  float largest = 0;
#pragma unroll 1
  for (int slab = kSlabs - 1; slab >= 0; --slab) {
    if (slab < kSlabs - 1) held = load_slabs(own, slab);
    const auto chunk = [&](int i) { return own_chunk(slab * kChunks + i); };
    Packed<Weight> weights[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) weights[i] = load_weight(weight, chunk(i));
#pragma unroll
    for (int first = 0; first < kChunks; first += kChunksPerLane) {
      const int count = smaller(kChunksPerLane, kChunks - first);
      Floats y[kChunksPerLane];
      if constexpr (kHasBlocks) largest = 0;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const Floats gamma = gamma_of(weights[first + i]);
        y[i] = output_of(unpack_again(h[first + i]), rstd, gamma).unpack();
#pragma unroll
        for (const float value : y[i].at) {
          largest =
              kHasBlocks ? larger_or_nan(largest, fabsf(value)) : fmaxf(largest, fabsf(value));
        }
      }
      if constexpr (kHasBlocks) {
        const Scale of_block = scale_for(warp_larger_or_nan<kSpanLanes>(largest), limits);
        factor = of_block.factor;
        if (rank_in_team() % kSpanLanes == 0) {
          scales.store(row, u32(chunk(first).column) / (kSpanChunks * kChunk), of_block.inverse);
        }
      }
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const ChunkPosition position = chunk(first + i).only_if(kWritesRowwise && is_live);
        store(data + row * kHidden, position, to_fp8(y[i] * factor));
      }
    }
  }

  if constexpr (kSpan == 0) {
    raise_amax(amax, earlier, largest);
    if (kIsDelayed && blockIdx.x == 0 && threadIdx.x == 0) *scale_inv = __frcp_rn(factor);
  } else if constexpr (kMxfp8) {
    // The columns of a small team can end before the padding of its scales does.
#pragma unroll
    for (int block = kSlabs * kChunks * kTeamColumns / 32; block % 4; ++block) {
      if (rank_in_team() == 0) scales.store(row, block, 0);
    }
  }
}

// The backward for many rows: dx, and one partial weight gradient for each block.
//
// One persistent block per SM walks over tiles of kTeams rows. Each thread owns the same columns in
// every row, so the weight gradient accumulates in its registers.
#include "common/dependent_launch.cuh"
#include "norm/column_sums.cuh"
#include "norm/gradients.cuh"
#include "norm/ring.cuh"

using StagedDy = StagedRows<Dy, kDyAlignment, kStagesDy>;
using StagedX = StagedRows<Normalized, kXAlignment, kStagesX>;
using StagedAdd = StagedRows<Add, kAddAlignment, kStagesAdd>;
using BlockSums = ColumnSums<kRowThreads, kChunks>;

// A stage holds dy, x, the added gradient, and each thread's own copy of rstd.
constexpr int kXOffset = StagedDy::kBytes;
constexpr int kAddOffset = kXOffset + StagedX::kBytes;
constexpr int kRstdOffset = kAddOffset + StagedAdd::kBytes;
constexpr int kStageBytes = kRstdOffset + kThreads * sizeof(float);

static_assert(kSlabs == 1 && kHasWeight && kStages >= 2);
static_assert(kStages * kStageBytes <= kSharedBytes);
static_assert(kTeams == 1 || sizeof(BlockSums) <= kSharedBytes);

DEVICE float* rstd_in(u8* stage) {
  return reinterpret_cast<float*>(stage + kRstdOffset) + threadIdx.x;
}

// Keeps the compiler from working these values out again at each use.
DEVICE Floats pinned(Floats values) {
#pragma unroll
  for (float& value : values.at) asm("" : "+f"(value));
  return values;
}

// The inputs are not __restrict__: with that, the compiler would keep in registers what a wide row
// must read again.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    rms_norm_backward(const Dy* dy, Strides dy_strides, const Normalized* x, Strides x_strides,
                      const Add* add, Strides add_strides, const float* rstds, const Weight* weight,
                      Dx* dx, SecondDx* second_dx, float* partials, Shape shape) {
  extern __shared__ __align__(16) u8 ring[];
  __shared__ WarpSums scratch[2];  // used in turn, so that a tile needs only one barrier

  const Strided<Dy> dy_rows{dy, dy_strides};
  const Strided<Normalized> x_rows{x, x_strides};
  const Strided<Add> add_rows{add, add_strides};
  const InputGradient input_gradient{dx, second_dx};

  // dx is dense, so any that fits in memory has far fewer than 2^31 tiles.
  const u32 tiles = (shape.rows + kTeams - 1) / kTeams;
  const auto own_row = [](u32 tile) { return i64{tile} * kTeams + team(); };

  // Rows past the end arrive as zeros, and add nothing to the weight gradient.
  const auto request = [&](u32 tile, u8* stage) {
    const i64 row = own_row(tile);
    const bool is_live = row < shape.rows;
    const i64 safe_row = is_live ? row : 0;
    const RowIndex index(safe_row, shape);
    StagedDy::request(stage, dy_rows[index], is_live);
    StagedX::request(stage + kXOffset, x_rows[index], is_live);
    StagedAdd::request(stage + kAddOffset, add_rows[index], is_live);
    copy_async<4>(rstd_in(stage), rstds + safe_row, is_live);
    commit_copies();
  };
  wait_then_launch_dependents<kWait>();
#pragma unroll
  for (int ahead = 0; ahead < kStages - 1; ++ahead) {
    request(blockIdx.x + ahead * gridDim.x, ring + ahead * kStageBytes);
  }

  // With kHoldsRow, gamma and the row stay in registers. A wider row reads them at each use.
  Floats gamma[kChunks];
  if constexpr (kHoldsRow && kHasDx) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      gamma[i] = pinned(gamma_of(load_weight(weight, own_chunk(i))));
  }
  const auto gamma_at = [&](int i) {
    return kHoldsRow ? gamma[i] : gamma_of(load_weight(weight, own_chunk(i)));
  };

  Floats dweight[kChunks] = {};
  int stage_offset = 0, free_offset = (kStages - 1) * kStageBytes, turn = 0;
#pragma unroll 1
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const i64 row = own_row(tile);
    const bool is_live = kTeams == 1 || row < shape.rows;
    const RowIndex index(row, shape);

    // Refill the stage that the last tile used, then wait for this tile's.
    request(tile + (kStages - 1) * gridDim.x, ring + free_offset);
    wait_for_copies<kStages - 1>();
    u8* stage = ring + stage_offset;
    free_offset = stage_offset;
    stage_offset = stage_offset == (kStages - 1) * kStageBytes ? 0 : stage_offset + kStageBytes;

    const float rstd = *rstd_in(stage);
    const auto dy_at = [&](int i) { return StagedDy::read(stage, dy_rows[index], i, is_live); };
    const auto xhat_at = [&](int i) {
      return StagedX::read(stage + kXOffset, x_rows[index], i, is_live) * rstd;
    };

    // The weight gradient, and this thread's part of mean(dxhat * xhat).
    Floats xhat[kChunks], dxhat[kChunks];
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const Floats gradient = dy_at(i);
      xhat[i] = xhat_at(i);
      accumulate_dweight(dweight[i], gradient, xhat[i]);
      if constexpr (kHasDx) {
        dxhat[i] = gradient * gamma_at(i);
        sum += dot(dxhat[i], xhat[i]);
        if constexpr (kHoldsRow) dxhat[i] = pinned(dxhat[i]), xhat[i] = pinned(xhat[i]);
      }
    }

    // The input gradient.
    if constexpr (kHasDx) {
      const float mean = row_mean(sum, scratch[turn ^= 1]);
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        if constexpr (!kHoldsRow) {
          dxhat[i] = dy_at(i) * gamma_at(i);
          xhat[i] = xhat_at(i);
        }
        const Floats added =
            StagedAdd::read(stage + kAddOffset, add_rows[index], i, kHasAdd && is_live);
        input_gradient.write(row, own_chunk(i).only_if(is_live), dxhat[i], xhat[i], rstd, mean,
                             added);
      }
    }
  }
  launch_dependents();

  // This block's partial row. Its teams are summed in the ring, once all are done with that.
  wait_for_copies<0>();
  float* partial = partials + i64{blockIdx.x} * kHidden;
  if constexpr (kTeams == 1) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) store(partial, own_chunk(i), dweight[i]);
  } else {
    __syncthreads();
    reinterpret_cast<BlockSums*>(ring)->reduce(dweight, [&](int column, float sum) {
      if (column < kHidden) partial[column] = sum;
    });
  }
}

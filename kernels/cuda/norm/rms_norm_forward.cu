// y = h * rstd * gamma, where h = x + residual as it is stored and rstd = rsqrt(mean(h²) + eps).
//
// One team of threads takes one row and keeps it in registers. Only a row of several slabs is read
// twice.
#include "norm/formulas.cuh"
#include "norm/row_address.cuh"
#include "norm/row_team.cuh"

struct Slab {
  Floats h[kChunks];
};

DEVICE Slab load_slab(const Input* x_row, const Residual* residual_row, int slab) {
  Packed<Input> x[kChunks];
  Packed<Residual> residual[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const ChunkPosition position = own_chunk(slab * kChunks + i);
    x[i] = load<kXAlignment>(x_row, position);
    residual[i] = load<kResidualAlignment>(residual_row, position.only_if(kHasResidual));
  }
  Slab result;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const Floats sum = kHasResidual ? x[i].unpack() + residual[i].unpack() : x[i].unpack();
    result.h[i] = kStoresSum ? rounded_to<Normalized>(sum) : sum;
  }
  return result;
}

// Left to itself, the compiler spills to reach full occupancy. A light row gets 64 registers.
constexpr bool kIsAligned = (kXAlignment & kResidualAlignment & kWeightAlignment) == 16;
constexpr bool kHasLightResidual =
    sizeof(Residual) == 2 && __CUDA_ARCH__ <= 900;  // later ones spill
constexpr bool kIsLight = kIsAligned && kSlabs == 1 && sizeof(Input) == 2 &&
                          sizeof(Normalized) == 2 && sizeof(Weight) == 2 &&
                          (!kHasResidual || kHasLightResidual);
constexpr int kMinBlocks = kIsLight || kChunks * kChunk <= 16 ? 1024 / kThreads : 1;

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocks)
    rms_norm_forward(const Input* __restrict__ x, Strides x_strides,
                     const Residual* __restrict__ residual, Strides residual_strides,
                     const Weight* __restrict__ weight, Output* __restrict__ y,
                     float* __restrict__ rstd_out, Normalized* __restrict__ sum_out, Shape shape,
                     float eps, const float* __restrict__ eps_tensor) {
  __shared__ WarpSums scratch;

  // A team past the end repeats the last row, since it must join the block's barrier.
  const i64 own_row = i64{blockIdx.x} * kTeams + team();
  const bool is_live = kTeams == 1 || own_row < shape.rows;
  const i64 row = is_live ? own_row : shape.rows - 1;
  const RowIndex index(row, shape);
  const Input* x_row = index.in(x, x_strides);
  const Residual* residual_row = index.in(residual, residual_strides);

  // The row's statistic.
  Slab held;
  float squares = 0;
#pragma unroll 1
  for (int slab = 0; slab < kSlabs; ++slab) {
    held = load_slab(x_row, residual_row, slab);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) squares += dot(held.h[i], held.h[i]);
  }
  const float rstd = rsqrtf(row_mean(squares, scratch) + (kHasEpsTensor ? *eps_tensor : eps));
  if (!is_live) return;
  if (own_chunk(0).column == 0) rstd_out[row] = rstd;

  // Its results. The slab that was read last is still in registers.
#pragma unroll 1
  for (int slab = kSlabs - 1; slab >= 0; --slab) {
    if (slab < kSlabs - 1) held = load_slab(x_row, residual_row, slab);
    Packed<Weight> weights[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      weights[i] = load_weight(weight, own_chunk(slab * kChunks + i));
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const ChunkPosition position = own_chunk(slab * kChunks + i);
      if constexpr (kStoresSum) store(sum_out + row * kHidden, position, held.h[i]);
      store(y + row * kHidden, position, rounded_if_asked(held.h[i] * rstd) * gamma_of(weights[i]));
    }
  }
}

// y = h * rstd * gamma, where h = x + residual as it is stored and rstd = rsqrt(mean(h²) + eps).
// A gate's activation multiplies either x, before all that, or y.
//
// One team of threads takes kTeamRows rows and keeps them in registers. They stay packed there, so
// that more threads fit on an SM and more loads are in flight. Only a row of several slabs is read
// twice.
#include "common/dependent_launch.cuh"
#include "common/numbers.cuh"
#include "norm/formulas.cuh"
#include "norm/row_address.cuh"
#include "norm/row_team.cuh"
#include "norm/slabs.cuh"

static_assert(kTeamRows == 1 || (kGroups == 1 && !kHasGate), "a team's rows share one gamma");

// The inputs are not __restrict__, since their loads could then move above the wait.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    rms_norm_forward(const Input* x, Strides x_strides, const Residual* residual,
                     Strides residual_strides, const Gate* gate, Strides gate_strides,
                     const Weight* weight, Output* y, float* rstd_out, Normalized* sum_out,
                     Shape shape, Number<kEpsOnDevice> eps) {
  __shared__ WarpSums scratch[kTeamRows];

  // A team repeats the last row in place of those past the end, since it must join the barrier.
  Row rows[kTeamRows];
#pragma unroll
  for (int r = 0; r < kTeamRows; ++r) {
    const i64 own_row = (i64{blockIdx.x} * kTeamRows + r) * kTeams + team();
    const bool is_live = (kTeams == 1 && r == 0) || own_row < shape.rows;
    const RowIndex index(is_live ? own_row : shape.rows - 1, shape);
    rows[r] = {own_row, is_live, index.in(x, x_strides), index.in(residual, residual_strides),
               index.in(gate, gate_strides)};
  }
  weight = weight_of_row(weight, rows[0].number);
  wait_then_launch_dependents<kWait>();

  Packed<Gate> gates[kChunks];
  const auto load_gates = [&](int slab) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const ChunkPosition position = own_chunk(slab * kChunks + i).only_if(kGatesLast);
      gates[i] = load_once<kGateAlignment>(rows[0].gate, position);
    }
  };
  if constexpr (kSlabs == 1) load_gates(0);  // with x, to save a trip to memory

  // The rows' statistic.
  Slabs held;
  float squares[kTeamRows] = {};
#pragma unroll 1
  for (int slab = 0; slab < kSlabs; ++slab) {
    held = load_slabs(rows, slab);
#pragma unroll
    for (int r = 0; r < kTeamRows; ++r) {
#pragma unroll
      for (const auto& chunk : held.h[r]) squares[r] += dot(chunk.unpack(), chunk.unpack());
    }
  }
  row_means(squares, scratch);
  if (!rows[0].is_live) return;
  const float eps_value = eps;
  float rstd[kTeamRows];
#pragma unroll
  for (int r = 0; r < kTeamRows; ++r) {
    rstd[r] = rsqrtf(squares[r] + eps_value);
    if (rank_in_team() == 0 && rows[r].is_live) rstd_out[rows[r].number] = rstd[r];
  }

  // Their results. The slab that was read last is still in registers.
#pragma unroll 1
  for (int slab = kSlabs - 1; slab >= 0; --slab) {
    if (slab < kSlabs - 1) held = load_slabs(rows, slab);
    if constexpr (kSlabs > 1) load_gates(slab);
    Packed<Weight> weights[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      weights[i] = load_weight(weight, own_chunk(slab * kChunks + i));
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const ChunkPosition position = own_chunk(slab * kChunks + i);
      if (!position.exists) break;
      const Floats gamma = gamma_of(weights[i]);
#pragma unroll
      for (int r = 0; r < kTeamRows; ++r) {
        if (r > 0 && !rows[r].is_live) break;
        const i64 offset = rows[r].number * kHidden;
        if constexpr (kStoresSum)
          store(sum_out + offset, position, converted<Normalized>(held.h[r][i]));
        Floats result = rounded_xhat(unpack_again(held.h[r][i]), rstd[r]) * gamma;
        if constexpr (kRoundsBeforeGate) result = rounded_if_asked(result);
        if constexpr (kGatesLast) result = result * activation_of(gates[i].unpack()).value;
        store(y + offset, position, result);
      }
    }
  }
}

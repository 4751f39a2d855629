// Loads what a forward kernel normalises: h = x + residual as it is stored, or x *
// activation(gate).
#pragma once

#include "norm/formulas.cuh"
#include "norm/row_team.cuh"

struct Row {
  i64 number;
  bool is_live;
  const Input* x;
  const Residual* residual;
  const Gate* gate;
};

using Held = Conditional<kGatesFirst, float, Normalized>;  // a gated h is never rounded

// One slab of h for each of the team's rows.
struct Slabs {
  Packed<Held> h[kTeamRows][kChunks];
};

DEVICE Slabs load_slabs(const Row (&rows)[kTeamRows], int slab) {
  Packed<Input> x[kTeamRows][kChunks];
  Packed<Residual> residual[kTeamRows][kChunks];
  Packed<Gate> gate[kTeamRows][kChunks];
#pragma unroll
  for (int r = 0; r < kTeamRows; ++r) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const ChunkPosition position = own_chunk(slab * kChunks + i);
      x[r][i] = load_once<kXAlignment>(rows[r].x, position);
      residual[r][i] =
          load_once<kResidualAlignment>(rows[r].residual, position.only_if(kHasResidual));
      gate[r][i] = load_once<kGateAlignment>(rows[r].gate, position.only_if(kGatesFirst));
    }
  }
  Slabs result;
#pragma unroll
  for (int r = 0; r < kTeamRows; ++r) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const Floats alone = x[r][i].unpack();
      if constexpr (kHasResidual) {
        result.h[r][i] = Packed<Held>::rounding(alone + residual[r][i].unpack());
      } else if constexpr (kGatesFirst) {
        result.h[r][i] = Packed<Held>::rounding(alone * activation_of(gate[r][i].unpack()).value);
      } else {
        result.h[r][i] = converted<Held>(x[r][i]);
      }
    }
  }
  return result;
}

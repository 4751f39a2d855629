// Loads what a forward kernel normalises: h = x + residual, as it is stored.
#pragma once

#include "norm/formulas.cuh"
#include "norm/row_team.cuh"

struct Row {
  i64 number;
  bool is_live;
  const Input* x;
  const Residual* residual;
};

// One slab of h for each of the team's rows.
struct Slabs {
  Packed<Normalized> h[kTeamRows][kChunks];
};

DEVICE Slabs load_slabs(const Row (&rows)[kTeamRows], int slab) {
  Packed<Input> x[kTeamRows][kChunks];
  Packed<Residual> residual[kTeamRows][kChunks];
#pragma unroll
  for (int r = 0; r < kTeamRows; ++r) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const ChunkPosition position = own_chunk(slab * kChunks + i);
      x[r][i] = load_once<kXAlignment>(rows[r].x, position);
      residual[r][i] =
          load_once<kResidualAlignment>(rows[r].residual, position.only_if(kHasResidual));
    }
  }
  Slabs result;
#pragma unroll
  for (int r = 0; r < kTeamRows; ++r) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const Floats alone = x[r][i].unpack();
      result.h[r][i] = kHasResidual ? Packed<Normalized>::rounding(alone + residual[r][i].unpack())
                                    : converted<Normalized>(x[r][i]);
    }
  }
  return result;
}

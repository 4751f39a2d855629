// What the kernels of fused_moe_aux_loss share.
#pragma once

#include "common/block.cuh"
#include "common/numbers.cuh"
#include "common/vector.cuh"

// factor / token_total^2, or 0 for no tokens. Without a token total, the factor already holds it.
template <class Total>
DEVICE float balance_scale(const Total* token_total, float factor) {
  if (token_total == nullptr) return factor;
  const float tokens = to_float(*token_total);
  return tokens == 0.0f ? 0.0f : factor / tokens / tokens;
}

// A thread keeps to one vector of columns and steps down the rows, so it reads its counts once.
// The grid has a thread for every vector of a row; those left over after whole rows have no work.
struct Strip {
  i64 column, first_row, row_step;

  DEVICE Strip(i64 rows, i64 columns, int vector) {
    const i64 vectors = columns / vector;
    column = grid_thread() % vectors * vector;
    row_step = grid_threads() / vectors;
    first_row = grid_thread() / vectors;
    if (first_row >= row_step) first_row = rows;
  }
};

// What the MTP loss's forward and backward share.
#pragma once

#include "common/block.cuh"
#include "common/numbers.cuh"

// A negative count stands for malformed document boundaries.
DEVICE float divisor_of(i64 count) { return count < 0 ? not_a_number() : at_least_one(count); }

// In per-token mode the loss is multiplied by the main loss's token count.
DEVICE float factor_with(const i64* main_count, float factor) {
  return main_count == nullptr ? factor : factor * to_float(*main_count);
}

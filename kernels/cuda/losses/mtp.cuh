// What the MTP loss's forward and backward share.
#pragma once

#include "common/block.cuh"
#include "common/numbers.cuh"

// A count is an integer, or a sum of weights. -1 or NaN stands for malformed document boundaries.
DEVICE bool is_malformed(i64 count) { return count < 0; }
DEVICE bool is_malformed(float count) { return isnan(count); }

// With a count of 0 there is nothing to divide.
DEVICE float divisor_of(Count count) {
  return is_malformed(count) ? not_a_number() : count == 0 ? 1.0f : to_float(count);
}

// A masked token counts for nothing, even if its value is NaN.
template <class Weight>
DEVICE float weighted(float value, Weight weight) {
  return weight ? value * to_float(weight) : 0.0f;
}

// In per-token mode the loss is multiplied by the main loss's token count.
DEVICE float factor_with(const Count* main_count, float factor) {
  return main_count == nullptr ? factor : factor * to_float(*main_count);
}

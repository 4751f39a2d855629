// A token's logits, held in registers by kLanes neighbouring lanes as interleaved vectors.
//
// The mapping follows from the expert count and the dtype alone, so a token's results have the
// same bits wherever it sits in whichever batch. The whole warp must call what reduces a row.
#pragma once

#include "common/block.cuh"
#include "common/numbers.cuh"
#include "common/vector.cuh"

constexpr int kPerLane = ceil_div(kExperts / kVector, kLanes) * kVector;
constexpr int kBlockRows = kThreads / kLanes;
static_assert(kExperts % kVector == 0 && kWarpSize % kLanes == 0);

struct Row {
  float values[kPerLane];
  DEVICE float& operator[](int i) { return values[i]; }
  DEVICE float operator[](int i) const { return values[i]; }
};

DEVICE bool leads_row() { return threadIdx.x % kLanes == 0; }

DEVICE int expert_of(int i) {
  return (i / kVector * kLanes + threadIdx.x % kLanes) * kVector + i % kVector;
}

// False for the slots that pad a row to a whole number of vectors per lane.
DEVICE bool is_expert(int i) {
  return (i / kVector + 1) * kLanes * kVector <= kExperts || expert_of(i) < kExperts;
}

// An integer `valid` says how many times each token counts, and a boolean one whether it does.
constexpr bool kHasRepeats = sizeof(Valid) > 1;

// Calls visit(token, repeats) for this row of lanes, equally often in the whole block. The block
// takes kBlockRows tokens from `start`, then from `start + step`, and so on up to `end`.
template <class Visit>
DEVICE void for_each_token_in(i64 start, i64 end, int step, const Valid* valid, Visit visit) {
  // The logits' loads depend on the flag, so it is fetched a round ahead.
  const auto flag_of = [&](i64 token) -> int {
    if (token >= end) return 0;
    if (valid == nullptr) return 1;
    // Read as a bool, it would be tested as soon as it is loaded.
    return kHasRepeats ? valid[token] : reinterpret_cast<const u8*>(valid)[token];
  };
  int next_flag = flag_of(start + threadIdx.x / kLanes);
#pragma unroll 1
  for (i64 first = start; first < end; first += step) {
    const i64 token = first + threadIdx.x / kLanes;
    const int repeats = kHasRepeats ? next_flag : next_flag != 0;
    next_flag = flag_of(token + step);
    visit(token, repeats);
  }
}

// The blocks take rounds of tokens in turn.
template <class Visit>
DEVICE void for_each_token(i64 tokens, const Valid* valid, Visit visit) {
  for_each_token_in(i64{blockIdx.x} * kBlockRows, tokens, gridDim.x * kBlockRows, valid, visit);
}

// A token that is not valid is not read. Padding is -inf, which scores 0 by every function.
DEVICE Row load_logits(const Logit* logits, i64 token, bool is_valid) {
  Row x;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) x[i] = is_expert(i) ? 0.0f : minus_infinity();
#pragma unroll
  for (int i = 0; i < kPerLane; i += kVector) {
    if (is_valid && is_expert(i)) {
      load_floats<kVector>(logits + token * kExperts + expert_of(i), &x[i]);
    }
  }
  return x;
}

template <class T>
DEVICE T lanes_max(T value) {
  // A whole warp finds the largest of its integers in one instruction.
  if constexpr (kLanes == kWarpSize) return __reduce_max_sync(kAllLanes, value);
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Flips a negative float's other bits, so that floats sort as signed integers. It is its own
// inverse.
DEVICE int sortable(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

DEVICE float row_max(const Row& row) {
  float largest = row[0];
#pragma unroll
  for (int i = 1; i < kPerLane; ++i) largest = fmaxf(largest, row[i]);
  return __int_as_float(sortable(lanes_max(sortable(__float_as_int(largest)))));
}

DEVICE float row_dot(const Row& a, const Row& b) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) sum = fmaf(a[i], b[i], sum);
  return warp_sum<kLanes>(sum);
}

// Scales the row to sum to 1, and returns the sum that it had.
DEVICE float normalise(Row& row) {
  float sum = row[0];
#pragma unroll
  for (int i = 1; i < kPerLane; ++i) sum += row[i];
  sum = warp_sum<kLanes>(sum);
  const float reciprocal = __fdividef(1.0f, sum);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) row[i] *= reciprocal;
  return sum;
}

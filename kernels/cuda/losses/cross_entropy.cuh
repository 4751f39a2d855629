// What the cross entropy's kernels share.
#pragma once

#include "common/block.cuh"
#include "common/numbers.cuh"
#include "losses/logit_transform.cuh"

// Finds a row in a tensor whose leading dimensions merge into at most three.
struct RowLayout {
  i64 inner_size, middle_size, inner_stride, middle_stride, outer_stride;

  DEVICE i64 offset_of(u32 row) const {
    if (row < inner_size) return row * inner_stride;  // most tensors, and no division
    const u32 inner = inner_size, middle = middle_size, rest = row / inner;
    return row % inner * inner_stride + rest % middle * middle_stride +
           rest / middle * outer_stride;
  }
};

// What is subtracted from logits before exp. It is never -inf, so that -inf logits give 0, not NaN.
DEVICE float shift_for(float largest) { return fmaxf(largest, -0x1.fffffep127f); }

// exp(x - shift). Subtracting first keeps it accurate however large the logits are.
DEVICE float shifted_exp(float x, float shift) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"((x - shift) * 1.442695041f));
  return result;
}

// z - shift, as the entropy weighs it. Its exp is 0 long before the floor, and 0 * -inf is NaN.
DEVICE float distance_from(float z, float shift) { return fmaxf(z - shift, -200.0f); }

constexpr int kNoColumn = 0x7fffffff;
constexpr int kSummaryFields = 5 + kEntropy;

// All that the loss needs of some columns of a row. Threads, blocks, slices of the output layer and
// ranks each make one, and all are merged alike. In memory they are [parts, fields, rows].
struct Summary {
  float largest = minus_infinity();  // of the logits x; the sums are of z
  float exp_sum = 0.0f;              // of shifted_exp(z, shift)
  float logit_sum = 0.0f;
  float label_logit = not_a_number();  // its x, once the label is found
  int argmax = kNoColumn;              // the first, in the whole vocabulary
  float distance_sum = 0.0f;           // of each exp times its distance_from(z, shift)

  DEVICE float shift(Transform z_of) const { return shift_for(z_of(largest)); }

  DEVICE void raise_largest_to(float value, Transform z_of) {
    const float before = z_of(largest);
    largest = value;
    const float factor = shifted_exp(before, shift(z_of));
    distance_sum = fmaf(exp_sum, distance_from(before, shift(z_of)), distance_sum) * factor;
    exp_sum *= factor;
  }

  DEVICE void merge(Summary other, Transform z_of) {
    if (other.largest > largest || (other.largest == largest && other.argmax < argmax)) {
      argmax = other.argmax;
    }
    raise_largest_to(fmaxf(largest, other.largest), z_of);
    other.raise_largest_to(largest, z_of);
    exp_sum += other.exp_sum;
    logit_sum += other.logit_sum;
    label_logit = fmaxf(label_logit, other.label_logit);  // which passes over a NaN
    distance_sum += other.distance_sum;
  }

  static DEVICE Summary load(const float* summaries, i64 part, i64 rows, i64 row) {
    const float* at = summaries + part * kSummaryFields * rows + row;
    Summary summary = {at[0], at[rows], at[2 * rows], at[3 * rows], __float_as_int(at[4 * rows])};
    if constexpr (kEntropy) summary.distance_sum = at[5 * rows];
    return summary;
  }

  DEVICE void store(float* summaries, i64 part, i64 rows, i64 row) const {
    float* at = summaries + part * kSummaryFields * rows + row;
    at[0] = largest, at[rows] = exp_sum, at[2 * rows] = logit_sum, at[3 * rows] = label_logit;
    at[4 * rows] = __int_as_float(argmax);
    if constexpr (kEntropy) at[5 * rows] = distance_sum;
  }
};

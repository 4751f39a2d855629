// What the cross entropy's kernels share.
#pragma once

#include "common/block.cuh"
#include "common/numbers.cuh"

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

constexpr int kNoColumn = 0x7fffffff;

// All that the loss needs of some columns of a row. Threads, blocks, slices of the output layer and
// ranks each make one, and all are merged alike. In memory they are [parts, 5, rows].
struct Summary {
  float largest = minus_infinity();
  float exp_sum = 0.0f;  // of shifted_exp(x, shift_for(largest))
  float logit_sum = 0.0f;
  float label_logit = not_a_number();  // until the label is found
  int argmax = kNoColumn;              // the first, in the whole vocabulary

  DEVICE void raise_largest_to(float value) {
    exp_sum *= shifted_exp(largest, shift_for(value));
    largest = value;
  }

  DEVICE void merge(Summary other) {
    if (other.largest > largest || (other.largest == largest && other.argmax < argmax)) {
      argmax = other.argmax;
    }
    raise_largest_to(fmaxf(largest, other.largest));
    other.raise_largest_to(largest);
    exp_sum += other.exp_sum;
    logit_sum += other.logit_sum;
    label_logit = fmaxf(label_logit, other.label_logit);  // which passes over a NaN
  }

  static DEVICE Summary load(const float* summaries, i64 part, i64 rows, i64 row) {
    const float* at = summaries + part * 5 * rows + row;
    return {at[0], at[rows], at[2 * rows], at[3 * rows], __float_as_int(at[4 * rows])};
  }

  DEVICE void store(float* summaries, i64 part, i64 rows, i64 row) const {
    float* at = summaries + part * 5 * rows + row;
    at[0] = largest, at[rows] = exp_sum, at[2 * rows] = logit_sum, at[3 * rows] = label_logit;
    at[4 * rows] = __int_as_float(argmax);
  }
};

// A gate's activation, SiLU or the sigmoid, and its derivative.
#pragma once

#include "norm/chunk.cuh"

DEVICE float exponential(float value) {
  if constexpr (kPreciseGate) return expf(value);
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value * 1.44269504f));
  return result;
}

// For a value from 1 to 2, which needs none of a division's special cases.
DEVICE float reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return kPreciseGate ? fmaf(result, fmaf(-value, result, 1), result) : result;
}

struct Activation {
  Floats value, slope;
};

// sigmoid(g) and 1 - sigmoid(g) both come from exp(-|g|), so nothing overflows or cancels.
DEVICE Activation activation_of(const Floats& gate) {
  Activation result;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const float g = gate.at[i], decay = exponential(-fabsf(g));
    const float larger = reciprocal(1 + decay), lesser = decay * larger;
    const float sigmoid = g < 0 ? lesser : larger, slope = larger * lesser;
    result.value.at[i] = kSilu ? g * sigmoid : sigmoid;
    result.slope.at[i] = kSilu ? fmaf(g, slope, sigmoid) : slope;
  }
  return result;
}

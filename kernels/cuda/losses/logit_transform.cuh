// What the loss sees of a logit x: z = x * scale, and then cap * tanh(z / cap).
//
// z rises with x, so the kernels find the largest logit and the argmax on x itself.
#pragma once

#include "common/numbers.cuh"
#include "config.cuh"

struct Tanh {
  float value, slope;
};

// Within a few roundings of fp32, where `tanh.approx` errs by 2^-11. The slope does not come from
// 1 - value², which cancels.
DEVICE Tanh tanh_of(float a) {
  float decay, larger;  // exp(-2 |a|), and 1 / (1 + decay)
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(fabsf(a) * -2.885390082f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(larger) : "f"(1.0f + decay));
  const float lesser = decay * larger, far = copysignf(fmaf(lesser, -2.0f, 1.0f), a);

  // Near 0 that cancels too. This is the minimax polynomial up to 0.55.
  const float square = a * a;
  float series = fmaf(square, 0.0164587591f, -0.0526841432f);
  series = fmaf(square, series, 0.133209422f);
  series = fmaf(square, series, -0.333329588f);
  const float near = fmaf(a, square * series, a);
  return {fabsf(a) < 0.55f ? near : far, 4.0f * lesser * larger};
}

struct Transform {
  float scale, cap, scale_over_cap;

  DEVICE Transform(float logit_scale, float softcap)
      : scale(kScales ? logit_scale : 1.0f),
        cap(softcap),
        scale_over_cap(kCaps ? scale / cap : 0) {}

  DEVICE float operator()(float x) const {
    if constexpr (kCaps) return cap * tanh_of(x * scale_over_cap).value;
    return kScales ? x * scale : x;
  }

  // dz / dx is this times the scale.
  DEVICE float slope_of_cap(float x) const { return tanh_of(x * scale_over_cap).slope; }
};

// RMSNorm's arithmetic on one chunk. Every kernel uses these, so all of them round alike.
#pragma once

#include "norm/chunk.cuh"

DEVICE Packed<Weight> load_weight(const Weight* weight, ChunkPosition position) {
  return load<kWeightAlignment>(weight, position.only_if(kHasWeight));
}

DEVICE Floats gamma_of(const Packed<Weight>& weight) {
  Floats gamma = weight.unpack();
#pragma unroll
  for (float& value : gamma.at) value = !kHasWeight ? 1 : kZeroCenteredGamma ? value + 1 : value;
  return gamma;
}

DEVICE Floats operator*(Floats values, float factor) {
#pragma unroll
  for (float& value : values.at) value *= factor;
  return values;
}

DEVICE Floats operator*(Floats a, const Floats& b) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) a.at[i] *= b.at[i];
  return a;
}

DEVICE Floats operator+(Floats a, const Floats& b) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) a.at[i] += b.at[i];
  return a;
}

// With `round_before_weight`, xhat = x * rstd is rounded to x's dtype before the weight meets it.
DEVICE Floats rounded_if_asked(const Floats& xhat) {
  return kRoundBeforeWeight ? rounded_to<Normalized>(xhat) : xhat;
}

// dweight += dy * xhat
DEVICE void accumulate_dweight(Floats& dweight, const Floats& dy, const Floats& xhat) {
  const Floats rounded = rounded_if_asked(xhat);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) dweight.at[i] = fmaf(dy.at[i], rounded.at[i], dweight.at[i]);
}

// From a chunk of the norm's input to its FP8 bytes.
#pragma once

#include "norm/formulas.cuh"

// The norm's output, rounded as its own kernel would store it.
DEVICE Packed<Output> output_of(const Floats& h, float rstd, const Floats& gamma) {
  return Packed<Output>::rounding(rounded_xhat(h, rstd) * gamma);
}

// Rounds to nearest even and saturates. The first value goes into the low byte.
DEVICE u32 fp8_pair(float first, float second) {
  u16 pair;
  if constexpr (kSameType<Fp8, e4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

DEVICE Packed<Fp8> to_fp8(const Floats& values) {
  static_assert(kChunk % 4 == 0);
  Packed<Fp8> bytes;
#pragma unroll
  for (int i = 0; i < kChunk / 4; ++i) {
    const float* four = values.at + 4 * i;
    bytes.words[i] = __byte_perm(fp8_pair(four[0], four[1]), fp8_pair(four[2], four[3]), 0x5410);
  }
  return bytes;
}

// What the backward kernels share: their arguments, and how their results are formed and stored.
#pragma once

#include "norm/formulas.cuh"
#include "norm/row_address.cuh"

template <class T>
struct Strided {
  const T* tensor;
  Strides strides;

  DEVICE const T* operator[](const RowIndex& index) const { return index.in(tensor, strides); }
};

struct InputGradient {
  Dx* dx;
  SecondDx* second_dx;  // a fused add's inputs may differ in dtype

  // dx = rstd * (dxhat - xhat * mean(dxhat * xhat)) + add
  DEVICE void write(i64 row, ChunkPosition position, const Floats& dxhat, const Floats& xhat,
                    float rstd, float mean, const Floats& add) const {
    Floats result;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float projected = fmaf(xhat.at[i], -mean, dxhat.at[i]);
      result.at[i] = kHasAdd ? fmaf(projected, rstd, add.at[i]) : projected * rstd;
    }
    store(dx + row * kHidden, position, result);
    if constexpr (kHasSecondDx) store(second_dx + row * kHidden, position, result);
  }
};

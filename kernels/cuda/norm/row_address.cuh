// Finds a row in tensors with up to three leading dimensions, each tensor with its own strides.
#pragma once

#include "common/types.cuh"
#include "config.cuh"

// Division by a multiplication, with constants from the host.
struct Divisor {
  i64 size;
  u64 multiplier;
  i64 shift;

  DEVICE i64 divide(i64 value) const { return __umul64hi(value, multiplier) >> int(shift); }
};

// Levels are listed innermost first.
struct Shape {
  i64 rows;
  Divisor levels[2];
};

struct Strides {
  i64 levels[3];
};

class RowIndex {
 public:
  DEVICE RowIndex(i64 row, const Shape& shape) {
#pragma unroll
    for (int level = 0; level < kLevels - 1; ++level) {
      const i64 outer = shape.levels[level].divide(row);
      at_[level] = row - outer * shape.levels[level].size;
      row = outer;
    }
    at_[kLevels - 1] = row;
  }

  template <class T>
  DEVICE const T* in(const T* tensor, const Strides& strides) const {
    i64 offset = 0;
#pragma unroll
    for (int level = 0; level < kLevels; ++level) offset += at_[level] * strides.levels[level];
    return tensor + offset;
  }

 private:
  i64 at_[kLevels];
};

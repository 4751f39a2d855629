// The last step of the weight gradient: one rounding, or an addition to an fp32 buffer.
#pragma once

#include "config.cuh"

DEVICE float earlier_dweight(const DWeight* dweight, int column) {
  return kAccumulates ? to_float(dweight[column]) : 0;
}

DEVICE void write_dweight(DWeight* dweight, int column, float sum, float earlier) {
  dweight[column] = from_float<DWeight>(kAccumulates ? sum + earlier : sum);
}

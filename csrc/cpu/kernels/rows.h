// What runs on one row between matmuls, where none of them can take it in. `out` may be any input.
#pragma once

#include "kernels/math.h"

namespace hexinfer {
namespace {

void scale(const float* x, Index count, float factor, float cap, const float* residual,
           float* out) {
  for (Index i = 0; i < count; i += kLanes) {
    FP32Vec16 y = load(x + i, count - i) * all(factor);
    if (cap > 0) y = softcap(y, cap);
    store(residual ? y + load(residual + i, count - i) : y, out + i, count - i);
  }
}

void rms_norm_and_add(const float* x, Index count, const Norm& norm, const float* residual,
                      float* work, float* out) {
  rms_norm(x, count, norm, residual ? work : out);
  if (residual) scale(work, count, 1, 0, residual, out);
}

}  // namespace
}  // namespace hexinfer

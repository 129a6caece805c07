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

void softmax(const float* x, Index count, float* out) {
  FP32Vec16 peaks = all(-kInfinity), sums = all(0);
  for (Index i = 0; i < count; i += kLanes) peaks = max(peaks, load(x + i, count - i), count - i);
  const FP32Vec16 peak = all(max_of(peaks));
  for (Index i = 0; i < count; i += kLanes) {
    const FP32Vec16 power = first_of(exp(load(x + i, count - i) - peak), all(0), count - i);
    store(power, out + i, count - i);
    sums = sums + power;
  }
  scale(out, count, 1 / sum_of(sums), 0, nullptr, out);
}

void sigmoid(const float* x, Index count, float* out) {
  for (Index i = 0; i < count; i += kLanes)
    store(all(1) / (all(1) + exp(all(0) - load(x + i, count - i))), out + i, count - i);
}

// It compares, where `min` would drop a NaN on some ISAs.
void clamped_gate(const float* gate, const float* up, Index count, ClampedGate clamp, float* out) {
  const FP32Vec16 high = all(clamp.limit), low = all(-clamp.limit);
  for (Index i = 0; i < count; i += kLanes) {
    FP32Vec16 g = load(gate + i, count - i), u = load(up + i, count - i);
    g = if_less(high, g, high, g);
    u = if_less(high, u, high, if_less(u, low, low, u));
    store(g / (all(1) + exp(g * all(-clamp.alpha))) * (u + all(1)), out + i, count - i);
  }
}

}  // namespace
}  // namespace hexinfer

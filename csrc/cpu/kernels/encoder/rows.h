// The layer norm and the ungated activations, on one row.
#pragma once

#include "kernels/encoder/abi.h"
#include "kernels/math.h"

namespace hexinfer {
namespace {

// The mean goes first: the squares of the values themselves would cancel.
void layer_norm(const float* x, Index count, const Norm& norm, const float* bias, float* out) {
  FP32Vec16 sums = all(0), squares = all(0);
  for (Index i = 0; i < count; i += kLanes) sums = sums + load(x + i, count - i);
  const FP32Vec16 mean = all(sum_of(sums) / float(count));
  for (Index i = 0; i < count; i += kLanes) {
    FP32Vec16 centred = load(x + i, count - i) - mean;
    if (count - i < kLanes) centred = first_of(centred, all(0), count - i);
    squares = fma(centred, centred, squares);
  }
  const FP32Vec16 gain = all(1 / __builtin_sqrtf(sum_of(squares) / float(count) + norm.eps));
  for (Index i = 0; i < count; i += kLanes) {
    const FP32Vec16 normed = (load(x + i, count - i) - mean) * gain;
    store(fma(normed, load(norm.weight + i, count - i), load(bias + i, count - i)), out + i,
          count - i);
  }
}

// It compares, where `max` would drop a NaN on some ISAs.
HEXINFER_INLINE FP32Vec16 relu(const FP32Vec16& x) { return if_less(x, all(0), all(0), x); }

// log(erfc(size / sqrt 2) / 2), from 0 to 6. It is nearly a parabola, so a minimax polynomial gives
// it with no division.
HEXINFER_INLINE FP32Vec16 log_normal_tail(const FP32Vec16& size) {
  FP32Vec16 tail = fma(all(1.91747495e-5f), size, all(-4.99404327e-4f));
  tail = fma(tail, size, all(5.48717147e-3f));
  tail = fma(tail, size, all(-0.036841508f));
  tail = fma(tail, size, all(-0.318133652f));
  tail = fma(tail, size, all(-0.797907174f));
  return fma(tail, size, all(-0.693146706f));
}

HEXINFER_INLINE FP32Vec16 gelu_tanh(const FP32Vec16& x) {
  return x / (all(1) + exp(x * fma(x * x, all(-kGeluCubic), all(-kGeluLinear))));
}

template <typename Function>
HEXINFER_INLINE void map_row(const float* x, Index count, float* out, Function function) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) function(load(x + i)).store(out + i);
  if (i < count) store(function(load(x + i, count - i)), out + i, count - i);
}

// relu(x) - |x| tail(|x|), within 2e-7. As one loop it is a chain too long for a core to overlap.
inline void gelu(const float* x, Index count, float* out) {
  constexpr Index kRun = 16 * kLanes;
  const auto size = [](const FP32Vec16& v) { return min(all(6), abs(v)); };
  alignas(64) float tails[kRun];
  for (Index first = 0; first < count; first += kRun) {
    const Index run = least(kRun, count - first);
    map_row(x + first, run, tails, [&](const FP32Vec16& v) { return log_normal_tail(size(v)); });
    map_row(tails, run, tails, [](const FP32Vec16& v) { return exp(v); });
    for (Index i = 0; i < run; i += kLanes) {
      const FP32Vec16 v = load(x + first + i, run - i);
      store(relu(v) - size(v) * load(tails + i, run - i), out + first + i, run - i);
    }
  }
}

void activate(const float* x, Index count, RowActivation activation, float* out) {
  using V = const FP32Vec16&;
  if (activation == RowActivation::gelu) return gelu(x, count, out);
  if (activation == RowActivation::gelu_tanh)
    return map_row(x, count, out, [](V v) { return gelu_tanh(v); });
  if (activation == RowActivation::relu) return map_row(x, count, out, [](V v) { return relu(v); });
  if (activation == RowActivation::relu2)
    return map_row(x, count, out, [](V v) { return relu(v) * relu(v); });
  map_row(x, count, out, [](V v) { return tanh(v); });
}

}  // namespace
}  // namespace hexinfer

// From a float row to int8: the Hadamard rotation, the scale, and the rounding.
#pragma once

#include "kernels/math.h"

namespace hexinfer {
namespace {

// Lanes i and i + Distance become their sum and their difference.
template <int Distance>
HEXINFER_INLINE FP32Vec16 butterfly(const FP32Vec16& v) {
  static constexpr struct Signs {
    float lanes[kLanes];
    constexpr Signs() {
      for (int i = 0; i < kLanes; ++i) lanes[i] = i & Distance ? -1 : 1;
    }
  } signs;
  return fma(v, FP32Vec16::load(signs.lanes), v.swapped<Distance>());
}

template <int Vectors>
HEXINFER_INLINE void rotate_vectors(float* row, Index block, const FP32Vec16& gain) {
  FP32Vec16 v[Vectors] = {};
  HEXINFER_UNROLL
  for (int i = 0; i < Vectors; ++i) {
    v[i] = butterfly<1>(FP32Vec16::load(row + i * kLanes));
    if (Vectors > 1 || block > 2) v[i] = butterfly<2>(v[i]);
    if (Vectors > 1 || block > 4) v[i] = butterfly<4>(v[i]);
    if (Vectors > 1 || block > 8) v[i] = butterfly<8>(v[i]);
  }
  HEXINFER_UNROLL
  for (int distance = 1; distance < Vectors; distance *= 2) {
    HEXINFER_UNROLL
    for (int i = 0; i < Vectors; ++i) {
      if (i & distance) continue;
      const FP32Vec16 sum = v[i] + v[i | distance];
      v[i | distance] = v[i] - v[i | distance];
      v[i] = sum;
    }
  }
  HEXINFER_UNROLL
  for (int i = 0; i < Vectors; ++i) (v[i] * gain).store(row + i * kLanes);
}

// In place, on a row padded to whole vectors. `block` is a power of two, up to 64.
inline void rotate(float* row, Index count, Index block) {
  if (block < 2) return;
  const FP32Vec16 gain = all(1 / __builtin_sqrtf(float(block)));
  for (Index i = 0; i < count; i += most(block, kLanes)) {
    if (block == 64)
      rotate_vectors<4>(row + i, block, gain);
    else if (block == 32)
      rotate_vectors<2>(row + i, block, gain);
    else
      rotate_vectors<1>(row + i, block, gain);
  }
}

constexpr InputScheme kSymmetricRows = {RowFormat::int8, 0, true, true, 0, 0};

// How far a row goes on each side of 0.
struct Reach {
  float below, above;
  bool finite;
};

HEXINFER_INLINE Reach reach_of(const float* row, Index count) {
  FP32Vec16 low = all(0), high = all(0), poison = all(0);
  for (Index i = 0; i < count; i += kLanes) {
    const FP32Vec16 v = load(row + i, count - i);
    low = min(low, v, count - i);
    high = max(high, v, count - i);
    poison = poison + (v - v);
  }
  return {max_of(abs(low)), max_of(high), sum_of(poison) == 0};
}

// A row that is not finite gets the scale NaN, so that it cannot pass for a result.
inline RowScale choose_scale(const float* row, Index count, const InputScheme& scheme) {
  const auto [below, above, finite] = reach_of(row, count);
  if (!finite) return {__builtin_nanf(""), 0};
  if (!scheme.dynamic) return {scheme.scale, scheme.zero_point};
  const float step =
      scheme.symmetric ? (below > above ? below : above) / 127 : (above + below) / 255;
  const float scale = step == 0 ? 1 : step;
  if (scheme.symmetric) return {scale, 0};
  const float zero_point = -128 + below / scale + kRounder - kRounder;
  return {scale, std::int32_t(zero_point < 127 ? zero_point : 127)};
}

template <typename T>
void quantize(const float* row, Index count, RowScale scale, T* out) {
  const FP32Vec16 divisor = all(scale.scale), shift = all(kRounder - float(scale.offset));
  for (Index i = 0; i < count; i += kLanes) {
    const FP32Vec16 steps = min(max(load(row + i, count - i) / divisor, all(-512)), all(512));
    store(INT8Vec16(steps + all(kRounder) - shift), out + i, count - i);
  }
}

}  // namespace
}  // namespace hexinfer

// Reductions, exp, tanh, log and the RMS norm, from operations that every ISA rounds alike.
#pragma once

#include "kernels/formats.h"

namespace hexinfer {
namespace {

HEXINFER_INLINE FP32Vec16 all(float value) { return FP32Vec16::all(value); }
HEXINFER_INLINE FP32Vec16 operator*(const FP32Vec16& a, float b) { return a * all(b); }

HEXINFER_INLINE FP32Vec16 lane_numbers() {
  static constexpr float numbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return FP32Vec16::load(numbers);
}

// An ISA that can do better than these two templates overloads them.
template <typename Vector>
HEXINFER_INLINE Vector fma(float a, const Vector& b, const Vector& c) {
  return fma(all(a), b, c);
}

// `head` in the first `count` lanes and `tail` in the rest.
template <typename Vector>
HEXINFER_INLINE Vector first_of(const Vector& head, const Vector& tail, Index count) {
  return if_less(lane_numbers(), all(float(count)), head, tail);
}

// Over at most `count` lanes. The others keep their values from `a`.
HEXINFER_INLINE FP32Vec16 min(const FP32Vec16& a, const FP32Vec16& b, Index count) {
  return count >= kLanes ? min(a, b) : first_of(min(a, b), a, count);
}

HEXINFER_INLINE FP32Vec16 max(const FP32Vec16& a, const FP32Vec16& b, Index count) {
  return count >= kLanes ? max(a, b) : first_of(max(a, b), a, count);
}

// One fixed tree, so that the rounding of a sum is the same everywhere.
template <typename Combine>
HEXINFER_INLINE float reduce(FP32Vec16 v, Combine combine) {
  v = combine(v, v.swapped<8>());
  v = combine(v, v.swapped<4>());
  v = combine(v, v.swapped<2>());
  return combine(v, v.swapped<1>()).first();
}

HEXINFER_INLINE float sum_of(const FP32Vec16& v) {
  return reduce(v, [](const FP32Vec16& a, const FP32Vec16& b) { return a + b; });
}

HEXINFER_INLINE float max_of(const FP32Vec16& v) {
  return reduce(v, [](const FP32Vec16& a, const FP32Vec16& b) { return max(a, b); });
}

// Adding this rounds a small number to the nearest whole one, ties to even, kept in the low bits.
constexpr float kRounder = 0x1.8p23f;

// Within 3e-7, relatively. It gives 0 below -80, where a product could turn subnormal and slow.
HEXINFER_INLINE FP32Vec16 exp(const FP32Vec16& x) {
  const FP32Vec16 bounded = min(all(88), max(all(-80), x));
  const FP32Vec16 exponent = fma(bounded, all(1.44269504f), all(kRounder + 127));
  const FP32Vec16 doublings = exponent - all(kRounder + 127);
  // ln 2 in two parts, the first so short that its multiples are exact.
  const FP32Vec16 rest =
      fma(doublings, all(-1.42860682e-6f), fma(doublings, all(-0.693145752f), bounded));
  FP32Vec16 series = fma(all(1.0f / 720), rest, all(1.0f / 120));
  series = fma(series, rest, all(1.0f / 24));
  series = fma(series, rest, all(1.0f / 6));
  series = fma(series, rest, all(0.5f));
  series = fma(series, rest, all(1));
  series = fma(series, rest, all(1));
  return if_less(x, all(-80), all(0), series * exponent.low_bits_as_exponent());
}

// Within 1e-6, relatively. Near 0 the quotient would cancel, so the series takes over.
HEXINFER_INLINE FP32Vec16 tanh(const FP32Vec16& x) {
  const FP32Vec16 square = x * x;
  FP32Vec16 series = fma(all(62.0f / 2835), square, all(-17.0f / 315));
  series = fma(series, square, all(2.0f / 15));
  series = fma(series, square, all(-1.0f / 3));
  series = fma(series, square, all(1));
  const FP32Vec16 growth = exp(min(all(40), x + x));
  return if_less(all(0.3f), abs(x), (growth - all(1)) / (growth + all(1)), series * x);
}

HEXINFER_INLINE FP32Vec16 softcap(const FP32Vec16& x, float cap) {
  return tanh(x * all(1 / cap)) * all(cap);
}

// For a positive, normal number.
inline double log(double x) {
  const std::uint64_t bits = bits_as<std::uint64_t>(x);
  const double doublings = double(bits >> 52) - 1023;
  const double fraction = bits_as<double>((bits << 12 >> 12) | std::uint64_t{1023} << 52);
  const double z = (fraction - 1) / (fraction + 1);
  double series = 0;  // of atanh
  for (int power = 21; power > 0; power -= 2) series = series * (z * z) + 1.0 / power;
  return doublings * 0.6931471805599453 + 2 * z * series;
}

// `out` may be `x`.
inline void rms_norm(const float* x, Index count, const Norm& norm, float* out) {
  FP32Vec16 squares = all(0);
  for (Index i = 0; i < count; i += kLanes) {
    const FP32Vec16 v = load(x + i, count - i);
    squares = fma(v, v, squares);
  }
  const FP32Vec16 gain = all(1 / __builtin_sqrtf(sum_of(squares) / float(count) + norm.eps));
  for (Index i = 0; i < count; i += kLanes)
    store(load(x + i, count - i) * gain * load(norm.weight + i, count - i), out + i, count - i);
}

// Both are y times a sigmoid.
HEXINFER_INLINE FP32Vec16 gate(Activation activation, const FP32Vec16& y, const FP32Vec16& up) {
  const FP32Vec16 z =
      activation == Activation::silu ? y : y * fma(y * y, all(kGeluCubic), all(kGeluLinear));
  return y / (all(1) + exp(all(0) - z)) * up;
}

}  // namespace
}  // namespace hexinfer

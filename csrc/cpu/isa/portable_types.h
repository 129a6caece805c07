// The vector types in plain C++, for any processor. They define what every other ISA must equal,
// bit for bit. An ISA supplies these types, `transpose`, and the micro-kernel of portable.h.
#pragma once

#include "kernels/scalar.h"

namespace hexinfer {
namespace {

struct FP32Vec16 {
  float lanes[kLanes];

  template <typename Lane>
  static HEXINFER_INLINE FP32Vec16 of(Lane lane) {
    FP32Vec16 result;
    for (int i = 0; i < kLanes; ++i) result.lanes[i] = lane(i);
    return result;
  }

  static FP32Vec16 all(float value) {
    return of([&](int) { return value; });
  }
  static FP32Vec16 load(const float* p) {
    return of([&](int i) { return p[i]; });
  }
  static FP32Vec16 load(const std::int8_t* p) {
    return of([&](int i) { return float(p[i]); });
  }
  static FP32Vec16 load(const std::uint8_t* p) {
    return of([&](int i) { return float(p[i]); });
  }
  static FP32Vec16 load(const std::int32_t* p) {
    return of([&](int i) { return float(p[i]); });
  }
  static FP32Vec16 load(const BFloat* p) {
    return of([&](int i) { return bits_as<float>(std::uint32_t(p[i]) << 16); });
  }
  static FP32Vec16 load(const Half* p) {
    return of([&](int i) {
      const std::uint32_t half = std::uint32_t(p[i]), shifted = (half & 0x7fff) << 13;
      const float finite = bits_as<float>(shifted) * 0x1p112f;  // subnormals too
      const bool special = shifted >= 0x0f800000;
      const std::uint32_t size = special ? shifted | 0x7f800000 : bits_as<std::uint32_t>(finite);
      return bits_as<float>(size | (half & 0x8000) << 16);
    });
  }

  void store(float* p) const { __builtin_memcpy(p, lanes, sizeof lanes); }
  float first() const { return lanes[0]; }

  // Lane i takes lane i ^ Distance.
  template <int Distance>
  FP32Vec16 swapped() const {
    return of([&](int i) { return lanes[i ^ Distance]; });
  }

  // Each lane's low nine bits become its sign and exponent.
  FP32Vec16 low_bits_as_exponent() const {
    return of([&](int i) { return bits_as<float>(bits_as<std::uint32_t>(lanes[i]) << 23); });
  }
};

#define HEXINFER_LANEWISE(expression) return FP32Vec16::of([&](int i) { return expression; })
using Vec = const FP32Vec16&;
inline FP32Vec16 operator+(Vec a, Vec b) { HEXINFER_LANEWISE(a.lanes[i] + b.lanes[i]); }
inline FP32Vec16 operator-(Vec a, Vec b) { HEXINFER_LANEWISE(a.lanes[i] - b.lanes[i]); }
inline FP32Vec16 operator*(Vec a, Vec b) { HEXINFER_LANEWISE(a.lanes[i] * b.lanes[i]); }
inline FP32Vec16 operator/(Vec a, Vec b) { HEXINFER_LANEWISE(a.lanes[i] / b.lanes[i]); }
inline FP32Vec16 abs(Vec a) { HEXINFER_LANEWISE(__builtin_fabsf(a.lanes[i])); }
inline FP32Vec16 fma(Vec a, Vec b, Vec c) {
  HEXINFER_LANEWISE(__builtin_fmaf(a.lanes[i], b.lanes[i], c.lanes[i]));
}
// a < b ? yes : no
inline FP32Vec16 if_less(Vec a, Vec b, Vec yes, Vec no) {
  HEXINFER_LANEWISE(a.lanes[i] < b.lanes[i] ? yes.lanes[i] : no.lanes[i]);
}
// Lane i takes the entry of a table of 16 that the i-th four bits name.
inline FP32Vec16 look_up(const float* table, std::uint64_t nibbles) {
  HEXINFER_LANEWISE(table[nibbles >> 4 * i & 15]);
}
// The same for a table of 8, with each index as two low bits and a top one.
inline FP32Vec16 look_up(const float* table, std::uint32_t pairs, std::uint16_t tops) {
  HEXINFER_LANEWISE(table[(pairs >> 2 * i & 3) | (tops >> i & 1u) << 2]);
}
#undef HEXINFER_LANEWISE

// Both give `b` if either is NaN.
inline FP32Vec16 min(Vec a, Vec b) { return if_less(a, b, a, b); }
inline FP32Vec16 max(Vec a, Vec b) { return if_less(b, a, a, b); }

inline void transpose(FP32Vec16 (&rows)[kLanes]) {
  for (int i = 0; i < kLanes; ++i) {
    for (int j = 0; j < i; ++j) {
      const float kept = rows[i].lanes[j];
      rows[i].lanes[j] = rows[j].lanes[i];
      rows[j].lanes[i] = kept;
    }
  }
}

struct INT8Vec16 {
  std::int8_t lanes[kLanes];

  // From whole numbers that fit 16 bits, saturating.
  explicit INT8Vec16(const FP32Vec16& whole) {
    for (int i = 0; i < kLanes; ++i) {
      const float low = whole.lanes[i] > -128 ? whole.lanes[i] : -128;
      lanes[i] = std::int8_t(low < 127 ? low : 127);
    }
  }

  void store(std::int8_t* p) const { __builtin_memcpy(p, lanes, sizeof lanes); }
  // Plus 128.
  void store(std::uint8_t* p) const {
    for (int i = 0; i < kLanes; ++i) p[i] = std::uint8_t(lanes[i] + 128);
  }
};

}  // namespace
}  // namespace hexinfer

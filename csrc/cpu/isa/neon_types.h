// The vector types for NEON, as any 64-bit Arm core has it. portable_types.h defines them.
#pragma once

#include <arm_neon.h>

#include "kernels/scalar.h"

namespace hexinfer {
namespace {

// A vector whose quarter `q` is the expression.
#define HEXINFER_QUARTERS(...)                                                            \
  const auto quarter = [&](int q) __attribute__((always_inline)) { return __VA_ARGS__; }; \
  return {                                                                                \
    {                                                                                     \
      quarter(0), quarter(1), quarter(2), quarter(3)                                      \
    }                                                                                     \
  }

template <typename T>
HEXINFER_INLINE uint8x16_t load_bytes(const T* p) {
  return vld1q_u8(reinterpret_cast<const std::uint8_t*>(p));
}

// Finishes a vector here, before any later load. The compilers would otherwise start far more than
// the registers hold.
template <typename Vector>
HEXINFER_INLINE void finish(const Vector& vector) {
  asm volatile("" : : "w"(vector) : "memory");
}

template <typename Vector, std::size_t Size>
HEXINFER_INLINE void finish(const Vector (&vectors)[Size]) {
  HEXINFER_UNROLL
  for (const Vector& each : vectors) finish(each);
}

#ifdef __ARM_FEATURE_DOTPROD
// Adds four channels' products with one run of four inputs. GCC would copy the intrinsic's sums.
template <int Run>
HEXINFER_INLINE void add_dot(int32x4_t& sums, int8x16_t channels, int8x16_t inputs) {
  asm("sdot %0.4s, %1.16b, %2.4b[%c3]" : "+w"(sums) : "w"(channels), "w"(inputs), "n"(Run));
}
#endif

struct FP32Vec16 {
  float32x4_t quarters[4];

  HEXINFER_INLINE float32x4_t operator[](int q) const { return quarters[q]; }

  static HEXINFER_INLINE FP32Vec16 of_halves(uint16x8_t low, uint16x8_t high) {
    const float16x8_t a = vreinterpretq_f16_u16(low), b = vreinterpretq_f16_u16(high);
    return {{vcvt_f32_f16(vget_low_f16(a)), vcvt_high_f32_f16(a), vcvt_f32_f16(vget_low_f16(b)),
             vcvt_high_f32_f16(b)}};
  }
  // Each of one quarter's four bytes, as the top of a word.
  static HEXINFER_INLINE uint32x4_t as_top_bytes(uint8x16_t bytes, int q) {
    const uint32x4_t places = (uint32x4_t{0, 1, 2, 3} + std::uint32_t(4 * q)) << 24 | 0xffffff;
    return vreinterpretq_u32_u8(vqtbl1q_u8(bytes, vreinterpretq_u8_u32(places)));
  }

  static HEXINFER_INLINE FP32Vec16 all(float value) {
    const float32x4_t each = vdupq_n_f32(value);
    return {{each, each, each, each}};
  }
  static HEXINFER_INLINE FP32Vec16 load(const float* p) { HEXINFER_QUARTERS(vld1q_f32(p + 4 * q)); }
  static HEXINFER_INLINE FP32Vec16 load(const Half* p) {
    return of_halves(vreinterpretq_u16_u8(load_bytes(p)), vreinterpretq_u16_u8(load_bytes(p + 8)));
  }
  static HEXINFER_INLINE FP32Vec16 load(const BFloat* p) {
    const uint16x8_t eights[2] = {vreinterpretq_u16_u8(load_bytes(p)),
                                  vreinterpretq_u16_u8(load_bytes(p + 8))};
    HEXINFER_QUARTERS(vreinterpretq_f32_u32(q % 2 ? vshll_high_n_u16(eights[q / 2], 16)
                                                  : vshll_n_u16(vget_low_u16(eights[q / 2]), 16)));
  }
  static HEXINFER_INLINE FP32Vec16 load(const std::int8_t* p) {
    HEXINFER_QUARTERS(vcvtq_n_f32_s32(vreinterpretq_s32_u32(as_top_bytes(load_bytes(p), q)), 24));
  }
  static HEXINFER_INLINE FP32Vec16 load(const std::uint8_t* p) {
    HEXINFER_QUARTERS(vcvtq_n_f32_u32(as_top_bytes(load_bytes(p), q), 24));
  }
  static HEXINFER_INLINE FP32Vec16 load(const std::int32_t* p) {
    HEXINFER_QUARTERS(vcvtq_f32_s32(vld1q_s32(p + 4 * q)));
  }

  HEXINFER_INLINE void store(float* p) const {
    HEXINFER_UNROLL
    for (int q = 0; q < 4; ++q) vst1q_f32(p + 4 * q, quarters[q]);
  }
  HEXINFER_INLINE float first() const { return vgetq_lane_f32(quarters[0], 0); }

  template <int Distance>
  HEXINFER_INLINE FP32Vec16 swapped() const {
    HEXINFER_QUARTERS(Distance == 1   ? vrev64q_f32(quarters[q])
                      : Distance == 2 ? vextq_f32(quarters[q], quarters[q], 2)
                                      : quarters[q ^ Distance / 4]);
  }

  HEXINFER_INLINE FP32Vec16 low_bits_as_exponent() const {
    HEXINFER_QUARTERS(vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(quarters[q]), 23)));
  }
};

using Vec = const FP32Vec16&;
HEXINFER_INLINE FP32Vec16 operator+(Vec a, Vec b) { HEXINFER_QUARTERS(vaddq_f32(a[q], b[q])); }
HEXINFER_INLINE FP32Vec16 operator-(Vec a, Vec b) { HEXINFER_QUARTERS(vsubq_f32(a[q], b[q])); }
HEXINFER_INLINE FP32Vec16 operator*(Vec a, Vec b) { HEXINFER_QUARTERS(vmulq_f32(a[q], b[q])); }
HEXINFER_INLINE FP32Vec16 operator/(Vec a, Vec b) { HEXINFER_QUARTERS(vdivq_f32(a[q], b[q])); }
HEXINFER_INLINE FP32Vec16 abs(Vec a) { HEXINFER_QUARTERS(vabsq_f32(a[q])); }
HEXINFER_INLINE FP32Vec16 fma(Vec a, Vec b, Vec c) {
  HEXINFER_QUARTERS(vfmaq_f32(c[q], a[q], b[q]));
}
HEXINFER_INLINE FP32Vec16 if_less(Vec a, Vec b, Vec yes, Vec no) {
  HEXINFER_QUARTERS(vbslq_f32(vcltq_f32(a[q], b[q]), yes[q], no[q]));
}
#undef HEXINFER_QUARTERS

// FMIN and FMINNM both differ from these, on NaN and on two zeros.
HEXINFER_INLINE FP32Vec16 min(Vec a, Vec b) { return if_less(a, b, a, b); }
HEXINFER_INLINE FP32Vec16 max(Vec a, Vec b) { return if_less(b, a, a, b); }

HEXINFER_INLINE FP32Vec16 load(const E5M2* p) {
  const uint8x16_t bytes = load_bytes(p);
  return FP32Vec16::of_halves(vshll_n_u8(vget_low_u8(bytes), 8), vshll_high_n_u8(bytes, 8));
}

// As float16, they are 1/256 of their values.
HEXINFER_INLINE FP32Vec16 load(const E4M3* p) {
  const int8x16_t bytes = vreinterpretq_s8_u8(load_bytes(p));
  const auto halves = [](int16x8_t shifted) {
    return vbicq_u16(vreinterpretq_u16_s16(shifted), vdupq_n_u16(0x4000));
  };
  const int16x8_t low = vshll_n_s8(vget_low_s8(bytes), 7), high = vshll_high_n_s8(bytes, 7);
  return FP32Vec16::of_halves(halves(low), halves(high)) * FP32Vec16::all(256);
}

// A table holds bytes, so each of a float's four is looked up in a plane of its own.
HEXINFER_INLINE FP32Vec16 look_up_planes(const uint8x16x4_t& planes, uint8x16_t indices) {
  const auto plane = [&](int byte) { return vqtbl1q_u8(planes.val[byte], indices); };
  const uint8x16x2_t low = vzipq_u8(plane(0), plane(1)), high = vzipq_u8(plane(2), plane(3));
  FP32Vec16 found;
  HEXINFER_UNROLL
  for (int q = 0; q < 4; ++q) {
    const uint16x8x2_t words =
        vzipq_u16(vreinterpretq_u16_u8(low.val[q / 2]), vreinterpretq_u16_u8(high.val[q / 2]));
    found.quarters[q] = vreinterpretq_f32_u16(words.val[q % 2]);
  }
  return found;
}

HEXINFER_INLINE FP32Vec16 look_up(const float* table, std::uint64_t nibbles) {
  const uint8x16_t bytes = vreinterpretq_u8_u64(vdupq_n_u64(nibbles));
  return look_up_planes(vld4q_u8(reinterpret_cast<const std::uint8_t*>(table)),
                        vzip1q_u8(bytes & 15, bytes >> 4));
}

HEXINFER_INLINE FP32Vec16 look_up(const float* table, std::uint32_t pairs, std::uint16_t tops) {
  const uint8x16_t lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  // Each lane takes its bits from bit `place` of the word on.
  const auto spread = [](std::uint32_t word, uint8x16_t place) {
    return vqtbl1q_u8(vreinterpretq_u8_u32(vdupq_n_u32(word)), place >> 3) >> (place & 7);
  };
  const uint8x8x4_t eight = vld4_u8(reinterpret_cast<const std::uint8_t*>(table));
  const auto plane = [&](int byte) { return vcombine_u8(eight.val[byte], eight.val[byte]); };
  return look_up_planes({{plane(0), plane(1), plane(2), plane(3)}},
                        (spread(pairs, lane + lane) & 3) | (spread(tops, lane) & 1) << 2);
}

// The low halves of two vectors, and then their high halves.
HEXINFER_INLINE float32x4x2_t zip_halves(float32x4_t a, float32x4_t b) {
  const float64x2_t x = vreinterpretq_f64_f32(a), y = vreinterpretq_f64_f32(b);
  return {{vreinterpretq_f32_f64(vzip1q_f64(x, y)), vreinterpretq_f32_f64(vzip2q_f64(x, y))}};
}

HEXINFER_INLINE void transpose(FP32Vec16 (&rows)[kLanes]) {
  FP32Vec16 columns[kLanes];
  HEXINFER_UNROLL
  for (int square = 0; square < 16; ++square) {
    const int from = square % 4, to = square / 4;
    const float32x4x2_t top = vtrnq_f32(rows[4 * to][from], rows[4 * to + 1][from]),
                        bottom = vtrnq_f32(rows[4 * to + 2][from], rows[4 * to + 3][from]);
    HEXINFER_UNROLL
    for (int i = 0; i < 4; ++i)
      columns[4 * from + i].quarters[to] = zip_halves(top.val[i % 2], bottom.val[i % 2]).val[i / 2];
  }
  HEXINFER_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = columns[i];
}

struct INT8Vec16 {
  int8x16_t bytes;

  HEXINFER_INLINE explicit INT8Vec16(const FP32Vec16& whole) {
    const auto eight = [&](int q) {
      return vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(whole[q])), vcvtnq_s32_f32(whole[q + 1]));
    };
    bytes = vqmovn_high_s16(vqmovn_s16(eight(0)), eight(2));
  }

  HEXINFER_INLINE void store(std::int8_t* p) const { vst1q_s8(p, bytes); }
  HEXINFER_INLINE void store(std::uint8_t* p) const {
    vst1q_u8(p, vreinterpretq_u8_s8(bytes) ^ 128);
  }
};

}  // namespace
}  // namespace hexinfer

// What the grouped kernels for dot products share. They keep their totals in registers through a
// chunk, and so scale one register of sums at a time.
#pragma once

#include "kernels/groups/tiles.h"

namespace hexinfer {
namespace {

constexpr int kQuads = kPanel / 4;

// One lane of a register, standing for all four. It is used in assembly, or GCC keeps a copy of it
// in all four lanes of another, and spills a total.
template <int Number>
struct Lane {
  float32x2_t both;
};

// An InputGroup in one register.
struct Record {
  Lane<0> scale;
  Lane<1> sum;

  static HEXINFER_INLINE Record load(const InputGroup* group) {
    const float32x2_t both = vld1_f32(&group->scale);
    return {{both}, {both}};
  }
};

// As much of a vector type as `add_group` needs.
struct Quad {
  float32x4_t lanes;

  static HEXINFER_INLINE Quad all(Quad same) { return same; }
  static HEXINFER_INLINE Quad all(Lane<1> lane) {
    Quad copies;
    asm volatile("dup %0.4s, %1.s[1]" : "=w"(copies.lanes) : "w"(lane.both));
    return copies;
  }
  HEXINFER_INLINE Quad operator*(Quad other) const { return {lanes * other.lanes}; }
  HEXINFER_INLINE Quad operator*(Lane<0> lane) const {
    return {vmulq_lane_f32(lanes, lane.both, 0)};
  }
};

HEXINFER_INLINE Quad fma(Quad a, Quad b, Quad c) { return {vfmaq_f32(c.lanes, a.lanes, b.lanes)}; }
template <int Number>
HEXINFER_INLINE Quad fma(Lane<Number> a, Quad b, Quad c) {
  asm("fmla %0.4s, %1.4s, %2.s[%c3]" : "+w"(c.lanes) : "w"(b.lanes), "w"(a.both), "n"(Number));
  return c;
}

template <bool HasOffsets, typename Input>
HEXINFER_INLINE void add_quad(float32x4_t& total, int32x4_t sums, const Input& input,
                              const float* scales, const float* offsets) {
  const Quad scale = {vld1q_f32(scales)}, offset = HasOffsets ? Quad{vld1q_f32(offsets)} : scale;
  total = add_group<HasOffsets>(Quad{total}, Quad{vcvtq_f32_s32(sums)}, input, scale, offset).lanes;
}

// Made anew for each sum. GCC would keep one in a register, and copy it more often than it is used.
HEXINFER_INLINE int32x4_t zeros() {
  int32x4_t made;
  asm volatile("movi %0.2d, #0" : "=w"(made));
  return made;
}

// With the pointer hidden, the compilers advance it within the instruction.
HEXINFER_INLINE int8x16x4_t load_next(const std::int8_t*& p) {
  const int8x16x4_t four = vld1q_s8_x4(p);
  p += sizeof four;
  asm("" : "+r"(p));
  return four;
}

}  // namespace
}  // namespace hexinfer

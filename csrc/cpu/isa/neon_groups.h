// The grouped micro-kernel for plain NEON. portable_groups.h defines it. Where there are dot
// products, neon_one_row.h and neon_row_pairs.h take its place, over the same codes.
#pragma once

#include "isa/panel_floats.h"

#ifdef __ARM_FEATURE_DOTPROD
#define HEXINFER_NEON_DOT
#endif

namespace hexinfer {
namespace {

// A vector holds four inputs of four channels.
constexpr Index kCodeRun = 4;
constexpr int kGroupRows = 2;
constexpr int tile_value_bits(int bits) { return bits < 4 ? 4 : bits; }

struct Codes {
  static constexpr Index kCount = 16;
  uint8x16_t bytes;

  static HEXINFER_INLINE Codes load(const std::uint8_t* p) { return {vld1q_u8(p)}; }
  HEXINFER_INLINE void store(std::uint8_t* p) const { vst1q_u8(p, bytes); }
  HEXINFER_INLINE Codes field(int from, int width, int to) const {
    const uint8x16_t moved = from > to ? bytes >> (from - to) : bytes << (to - from);
    // A shift from one end of the byte to the other leaves nothing to clear.
    if ((from + width == 8 && to == 0) || (from == 0 && to + width == 8)) return {moved};
    return {moved & std::uint8_t(((1 << width) - 1) << to)};
  }
  HEXINFER_INLINE Codes look_up(const std::uint8_t* table) const {
    return {vqtbl1q_u8(vld1q_u8(table), bytes)};
  }
  HEXINFER_INLINE Codes operator|(const Codes& other) const { return {bytes | other.bytes}; }
  HEXINFER_INLINE Codes flipped() const { return {bytes ^ 128}; }
};

// FMAX keeps a NaN, which spares the search for one.
HEXINFER_INLINE float peak_of(const FP32Vec16& left, const FP32Vec16& right, float floor) {
  const FP32Vec16 a = abs(left), b = abs(right);
  const auto of_quarter = [&](int q) { return vmaxq_f32(a[q], b[q]); };
  const float peak = vmaxvq_f32(
      vmaxq_f32(vmaxq_f32(of_quarter(0), of_quarter(1)), vmaxq_f32(of_quarter(2), of_quarter(3))));
  return peak < floor ? floor : peak < kInfinity ? peak : kInfinity;
}

// Products are signed. Whole bytes lose 128 to become so, and their sums start from 128 times the
// sum of the inputs.
template <bool WholeBytes>
HEXINFER_INLINE int8x16_t as_signed(Codes values) {
  return vreinterpretq_s8_u8((WholeBytes ? values.flipped() : values).bytes);
}

template <int Inputs>
HEXINFER_INLINE int32x4_t start_for_whole_bytes(const std::int8_t* row) {
  int16x8_t pairs = vpaddlq_s8(vld1q_s8(row));
  if (Inputs > 16) pairs = vpadalq_s8(pairs, vld1q_s8(row + 16));
  return vdupq_n_s32(vaddlvq_s16(pairs)) << 7;
}

// One row's sums with four channels. Products are first summed in 16 bits, which hold sixteen of
// 4-bit values, eight of 5, four of 6, and two of signed bytes.
template <int Runs, int ValueBits>
class QuadSums {
 public:
  HEXINFER_INLINE void add(int run, int8x16_t values, int8x16_t inputs) {
    const int8x8_t a = vget_low_s8(values), b = vget_low_s8(inputs);
    narrow_[0] = run % kSpan ? vmlal_s8(narrow_[0], a, b) : vmull_s8(a, b);
    narrow_[1] =
        run % kSpan ? vmlal_high_s8(narrow_[1], values, inputs) : vmull_high_s8(values, inputs);
    HEXINFER_UNROLL
    for (int i = 0; i < 2 && (run + 1) % kSpan == 0; ++i)
      wide_[i] = run < kSpan ? vpaddlq_s16(narrow_[i]) : vpadalq_s16(wide_[i], narrow_[i]);
  }

  HEXINFER_INLINE int32x4_t total() const {
    if (ValueBits == 4) return vpaddlq_s16(vpaddq_s16(narrow_[0], narrow_[1]));
    return vpaddq_s32(wide_[0], wide_[1]);
  }

 private:
  static constexpr int kSpan = int(least(Runs, most(2, 256 >> ValueBits)));

  int16x8_t narrow_[2] = {};
  int32x4_t wide_[2] = {};
};

template <int Rows, int Inputs, int ValueBits, typename Values, typename Take>
HEXINFER_INLINE void group_tile(const std::int8_t* rows, Index stride, Values values, Take take) {
  constexpr int kRuns = Inputs / kCodeRun;
  int8x16_t inputs[Rows][kRuns];
  int32x4_t start[Rows] = {};
  HEXINFER_UNROLL
  for (int row = 0; row < Rows; ++row) {
    unrolled<kRuns>([&](auto run) __attribute__((always_inline)) {
      const int32x4_t four =
          vreinterpretq_s32_s8(vld1q_s8(rows + row * stride + run.value / 4 * 16));
      inputs[row][run.value] = vreinterpretq_s8_s32(vdupq_laneq_s32(four, run.value % 4));
    });
    if (ValueBits == 8) start[row] = start_for_whole_bytes<Inputs>(rows + row * stride);
  }
  HEXINFER_UNROLL
  for (Index first = 0; first < kPanel; first += kLanes) {
    FP32Vec16 floats[Rows];
    HEXINFER_UNROLL
    for (int quad = 0; quad < 4; ++quad) {
      QuadSums<kRuns, ValueBits> sums[Rows];
      HEXINFER_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        const Index place = (run * kPanel + first + 4 * quad) * kCodeRun;
        const int8x16_t four_channels = as_signed<ValueBits == 8>(values(place));
        HEXINFER_UNROLL
        for (int row = 0; row < Rows; ++row) sums[row].add(run, four_channels, inputs[row][run]);
      }
      HEXINFER_UNROLL
      for (int row = 0; row < Rows; ++row) {
        floats[row].quarters[quad] = vcvtq_f32_s32(start[row] + sums[row].total());
        if (Rows > 1) finish(floats[row].quarters[quad]);
      }
    }
    take(first, floats);
  }
}

}  // namespace
}  // namespace hexinfer

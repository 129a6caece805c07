// 64-bit Arm's int8 micro-kernel, with the best product that it is compiled for: SMMLA (i8mm),
// SDOT (dotprod) or SMULL. portable.h defines it.
#pragma once

#include "isa/neon_types.h"

namespace hexinfer {
namespace {

constexpr int kTileRows = 6;
constexpr int kAccumulators = 6;
using Int8Input = std::int8_t;

// Each `Products` holds the sums of some rows and channels in registers. `add` takes kLanes inputs,
// and `sums` gives one row's four channels.
#if defined(__ARM_FEATURE_MATMUL_INT8)
constexpr Index kInt8Group = 8;

// A register has two rows by two channels. An odd row is paired with itself.
template <int Rows, int Channels>
struct Products {
  static constexpr int kPairs = (Rows + 1) / 2;
  int32x4_t squares[kPairs][Channels / 2] = {};

  HEXINFER_INLINE void add(const std::int8_t* rows, Index stride, const std::int8_t* weights) {
    HEXINFER_UNROLL
    for (Index k = 0; k < kLanes; k += kInt8Group) {
      int8x16_t inputs[kPairs];
      HEXINFER_UNROLL
      for (int pair = 0; pair < kPairs; ++pair)
        inputs[pair] = vcombine_s8(vld1_s8(rows + 2 * pair * stride + k),
                                   vld1_s8(rows + least(2 * pair + 1, Rows - 1) * stride + k));
      HEXINFER_UNROLL
      for (int v = 0; v < Channels / 2; ++v) {
        const int8x16_t two_channels = vld1q_s8(weights + k * kPanel + 16 * v);
        HEXINFER_UNROLL
        for (int pair = 0; pair < kPairs; ++pair)
          squares[pair][v] = vmmlaq_s32(squares[pair][v], inputs[pair], two_channels);
        if (Rows > 2 && v % 4 == 3) finish(squares);
      }
    }
  }

  HEXINFER_INLINE int32x4_t sums(int row, int quad) const {
    const int32x4_t* two = squares[row / 2] + 2 * quad;
    const float32x4x2_t rows =
        zip_halves(vreinterpretq_f32_s32(two[0]), vreinterpretq_f32_s32(two[1]));
    return vreinterpretq_s32_f32(rows.val[row % 2]);
  }
};
#else
#if defined(__ARM_FEATURE_DOTPROD)
constexpr Index kInt8Group = 4;
#else
constexpr Index kInt8Group = 2;
#endif

template <int Rows, int Channels>
struct Products {
  int32x4_t quads[Rows][Channels / 4] = {};

#if defined(__ARM_FEATURE_DOTPROD)
  HEXINFER_INLINE void add(const std::int8_t* rows, Index stride, const std::int8_t* weights) {
    int8x16_t inputs[Rows];
    HEXINFER_UNROLL
    for (int row = 0; row < Rows; ++row) inputs[row] = vld1q_s8(rows + row * stride);
    unrolled<4>([&](auto lane) __attribute__((always_inline)) {
      HEXINFER_UNROLL
      for (int v = 0; v < Channels / 4; ++v) {
        const int8x16_t four_channels = vld1q_s8(weights + 4 * lane.value * kPanel + 16 * v);
        HEXINFER_UNROLL
        for (int row = 0; row < Rows; ++row)
          add_dot<lane.value>(quads[row][v], four_channels, inputs[row]);
        if (Rows > 4 && v % 2) finish(quads);
      }
    });
  }
#else
  // Two products of -128 would overflow 16 bits, so each is widened before it is added.
  HEXINFER_INLINE void add(const std::int8_t* rows, Index stride, const std::int8_t* weights) {
    HEXINFER_UNROLL
    for (Index k = 0; k < kLanes; k += kInt8Group) {
      int8x16_t eights[Channels / 8];
      HEXINFER_UNROLL
      for (int v = 0; v < Channels / 8; ++v) eights[v] = vld1q_s8(weights + k * kPanel + 16 * v);
      HEXINFER_UNROLL
      for (int row = 0; row < Rows; ++row) {
        std::int16_t two;
        __builtin_memcpy(&two, rows + row * stride + k, sizeof two);
        int8x16_t inputs = vreinterpretq_s8_s16(vdupq_n_s16(two));
        asm(""
            : "+w"(inputs));  // or clang uses its low half alone, and moves the weights' high one
        HEXINFER_UNROLL
        for (int v = 0; v < Channels / 4; v += 2) {
          const int8x16_t eight = eights[v / 2];
          int32x4_t* sums = quads[row] + v;
          sums[0] = vpadalq_s16(sums[0], vmull_s8(vget_low_s8(eight), vget_low_s8(inputs)));
          sums[1] = vpadalq_s16(sums[1], vmull_high_s8(eight, inputs));
          finish(sums[0]), finish(sums[1]);
        }
      }
    }
  }
#endif

  HEXINFER_INLINE int32x4_t sums(int row, int quad) const { return quads[row][quad]; }
};
#endif

// Their 16 KiB of a panel stay in the first-level cache from one pass to the next.
constexpr Index kPassInputs = 512;
constexpr Index kStepLines = kLanes * kPanel / 64;

// 6 rows x 16 channels fill 24 of the 32 registers, so a panel takes two passes. They take turns
// and share the prefetching, or memory would idle during the second. Up to two rows need only one.
template <int Rows>
void int8_tile(const Int8Input* rows, Index stride, const std::int8_t* panel, Index inputs,
               std::int32_t* sums, Prefetcher ahead) {
  constexpr int kPasses = Rows <= 2 ? 1 : 2, kChannels = kPanel / kPasses;
  const Index lines = ahead.lines, stretch = kPasses == 1 ? inputs : kPassInputs;
  __builtin_memset(sums, 0, Rows * kPanel * sizeof(std::int32_t));
  for (Index begin = 0; begin < inputs; begin += stretch) {
    HEXINFER_ROLLED
    for (Index pass = 0; pass < kPasses; ++pass) {
      ahead.lines = (lines + pass) / kPasses;
      Products<Rows, kChannels> products;
      for (Index k = begin, end = least(inputs, begin + stretch); k < end; k += kLanes) {
        // A lone tile fetches as much as it reads, which needs no loop.
        if (Rows <= 2 && lines == kStepLines)
          Prefetcher{ahead.next + std::uintptr_t(k * kPanel), kStepLines}.advance();
        else
          ahead.advance();
        products.add(rows + k, stride, panel + k * kPanel + pass * kChannels * kInt8Group);
      }
      HEXINFER_UNROLL
      for (int row = 0; row < Rows; ++row) {
        HEXINFER_UNROLL
        for (int quad = 0; quad < kChannels / 4; ++quad) {
          std::int32_t* place = sums + row * kPanel + pass * kChannels + 4 * quad;
          vst1q_s32(place, vaddq_s32(vld1q_s32(place), products.sums(row, quad)));
        }
      }
    }
  }
}

}  // namespace
}  // namespace hexinfer

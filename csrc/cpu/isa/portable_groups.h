// What kernels/groups needs of an ISA, in plain C++. It defines what every other ISA must equal.
#pragma once

#include "isa/panel_floats.h"

namespace hexinfer {
namespace {

// Inputs of one channel whose codes lie side by side.
constexpr Index kCodeRun = kInt8Group;
// The highest tile, a power of two.
constexpr int kGroupRows = 4;
// What `group_tile` is told for values of so many bits: 8, unless it is faster with fewer.
constexpr int tile_value_bits(int) { return 8; }

// A vector of bytes. The count divides 128.
struct Codes {
  static constexpr Index kCount = 32;
  std::uint8_t lanes[kCount];

  template <typename Lane>
  static HEXINFER_INLINE Codes of(Lane lane) {
    Codes result;
    HEXINFER_ROLLED
    for (int i = 0; i < kCount; ++i) result.lanes[i] = std::uint8_t(lane(i));
    return result;
  }

  static Codes load(const std::uint8_t* p) {
    return of([&](int i) { return p[i]; });
  }
  void store(std::uint8_t* p) const { __builtin_memcpy(p, lanes, sizeof lanes); }
  // `width` bits of each byte, moved from bit `from` to bit `to`.
  HEXINFER_INLINE Codes field(int from, int width, int to) const {
    return of([&](int i) { return (lanes[i] >> from & ((1 << width) - 1)) << to; });
  }
  // In a table of 16.
  Codes look_up(const std::uint8_t* table) const {
    return of([&](int i) { return table[lanes[i]]; });
  }
  Codes operator|(const Codes& other) const {
    return of([&](int i) { return lanes[i] | other.lanes[i]; });
  }
};

// Of one row and 16 channels. Inlined in every tile, it would triple the time to compile.
template <int Inputs>
__attribute__((noinline)) FP32Vec16 sum_products(const std::int8_t* row,
                                                 const std::uint8_t* weights) {
  std::int32_t sums[kLanes] = {};
  for (Index k = 0; k < Inputs; k += kCodeRun) {
    HEXINFER_ROLLED
    for (Index lane = 0; lane < kLanes; ++lane)
      for (Index i = 0; i < kCodeRun; ++i)
        sums[lane] += row[k + i] * weights[k * kPanel + lane * kCodeRun + i];
  }
  return load(sums);
}

// Sums rows[Rows][Inputs] x values[Inputs / kCodeRun][kPanel][kCodeRun] exactly. No input is -128.
// `values(place)` gives a vector of them, and `take(channel, sums[Rows])` gets each 16 channels,
// or all of them as PanelFloats.
template <int Rows, int Inputs, int ValueBits, typename Values, typename Take>
HEXINFER_INLINE void group_tile(const std::int8_t* rows, Index stride, Values values, Take take) {
  std::uint8_t weights[Inputs * kPanel];
  for (Index place = 0; place < Inputs * kPanel; place += Codes::kCount)
    values(place).store(weights + place);
  for (Index first = 0; first < kPanel; first += kLanes) {
    FP32Vec16 sums[Rows];
    HEXINFER_ROLLED
    for (int row = 0; row < Rows; ++row)
      sums[row] = sum_products<Inputs>(rows + row * stride, weights + first * kCodeRun);
    take(first, sums);
  }
}

}  // namespace
}  // namespace hexinfer

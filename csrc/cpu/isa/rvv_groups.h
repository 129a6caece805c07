// The grouped micro-kernel for RVV. portable_groups.h defines it.
//
// As in rvv.h, lanes are output channels, and a row spends a scalar load and a multiply-add on each
// input. Values of up to 6 bits are multiplied as bytes into 16-bit sums, which goes twice as fast
// as into 32-bit ones.
#pragma once

#include "isa/rvv_panel_floats.h"

namespace hexinfer {
namespace {

constexpr Index kCodeRun = 1;
// A row's sums take 12 registers at 128 bits, and 6 at 256.
constexpr int kGroupRows = kVectorBits == 128 ? 2 : 4;
constexpr int tile_value_bits(int bits) { return bits < 4 ? 4 : bits; }

// One input's values, in every channel.
using PanelBytes = RVV_TYPE(32, vuint8);

// Several inputs' values, if each fills whole registers and so can be named without being moved.
struct Codes {
#if __riscv_v_fixed_vlen <= 256
  static constexpr Index kCount = 4 * kVectorBits / 8;
  using Bytes = vuint8m4_t;
  typedef Bytes SizedBytes RVV_SIZE(kCount);

  static HEXINFER_INLINE Bytes load_bytes(const std::uint8_t* p, std::size_t count) {
    return __riscv_vle8_v_u8m4(p, count);
  }
  template <int Input>
  HEXINFER_INLINE PanelBytes of_input() const {
    return RVV(32, vget_u8)(get(), Input);
  }
#else
  static constexpr Index kCount = kPanel;
  using Bytes = PanelBytes;
  typedef Bytes SizedBytes RVV_SIZE(kCount);

  static HEXINFER_INLINE Bytes load_bytes(const std::uint8_t* p, std::size_t count) {
    return RVV(32, vle8_v_u8)(p, count);
  }
  template <int>
  HEXINFER_INLINE PanelBytes of_input() const {
    return get();
  }
#endif
  SizedBytes lanes;

  HEXINFER_INLINE Bytes get() const { return lanes; }

  static HEXINFER_INLINE Codes load(const std::uint8_t* p) { return {load_bytes(p, kCount)}; }
  HEXINFER_INLINE void store(std::uint8_t* p) const { __riscv_vse8(p, get(), kCount); }
  HEXINFER_INLINE Codes field(int from, int width, int to) const {
    Bytes moved = get();
    if (from > to) moved = __riscv_vsrl(moved, std::size_t(from - to), kCount);
    if (from < to) moved = __riscv_vsll(moved, std::size_t(to - from), kCount);
    // A shift from one end of the byte to the other leaves nothing to clear.
    if ((from + width == 8 && to == 0) || (from == 0 && to + width == 8)) return {moved};
    return {__riscv_vand(moved, std::uint8_t(((1 << width) - 1) << to), kCount)};
  }
  HEXINFER_INLINE Codes look_up(const std::uint8_t* table) const {
    return {__riscv_vrgather(load_bytes(table, 16), get(), kCount)};
  }
  HEXINFER_INLINE Codes operator|(const Codes& other) const {
    return {__riscv_vor(get(), other.get(), kCount)};
  }
};

// Finishes a vector here. The compilers would otherwise mix unpacking with multiplying, and change
// vtype at each turn.
template <typename Vector>
HEXINFER_INLINE void finish(Vector vector) {
  asm volatile("" ::"vr"(vector) : "memory");
}

// A sum for each channel.
using Narrow = RVV_TYPE(64, vint16);
using Wide = RVV_TYPE(128, vint32);
typedef Narrow SizedNarrow RVV_SIZE(64);
typedef Wide SizedWide RVV_SIZE(128);

// One row's exact sums, in every channel. The inputs take turns among the chains, and come in
// order.
template <int Inputs, int ValueBits, int Chains>
class RowSums {
 public:
  HEXINFER_INLINE void add(int k, std::int8_t input, PanelBytes values) {
    if constexpr (ValueBits == 8) {
      const Narrow weights = RVV(64, vreinterpret_i16)(__riscv_vzext_vf2(values, kPanel));
      wide_ = k ? __riscv_vwmacc(Wide(wide_), input, weights, kPanel)
                : __riscv_vwmul(weights, input, kPanel);
    } else {
      SizedNarrow& sum = narrow_[k % Chains];
      sum = k % kSpan >= Chains ? __riscv_vwmaccsu(Narrow(sum), input, values, kPanel)
                                : __riscv_vwmul(RVV(32, vreinterpret_i8)(values), input, kPanel);
    }
  }

  // After every step, with the inputs added so far.
  HEXINFER_INLINE void end_step(int added) {
    if constexpr (ValueBits == 8) return finish(Wide(wide_));
    const Narrow first = narrow_[0], last = narrow_[Chains - 1];
    if (added % kSpan) return finish(first), finish(last);
    if (added == kSpan) {
      wide_ = Chains == 2 ? __riscv_vwadd_vv(first, last, kPanel) : __riscv_vwcvt_x(first, kPanel);
    } else {
      wide_ = __riscv_vwadd_wv(Wide(wide_), first, kPanel);
      if (Chains == 2) wide_ = __riscv_vwadd_wv(Wide(wide_), last, kPanel);
    }
    finish(Wide(wide_));
  }

  HEXINFER_INLINE PanelFloats floats() const { return {__riscv_vfcvt_f(Wide(wide_), kPanel)}; }

 private:
  // The inputs whose products the chains hold: 16 bits have room for 16 of 4-bit values.
  static constexpr int kSpan = int(least(Inputs, Chains * (256 >> ValueBits)));

  SizedNarrow narrow_[Chains] = {};
  SizedWide wide_ = {};
};

// A lone row has two chains, or each multiply-add would wait for the one before. Its steps take
// both nibbles of the bytes that they load.
template <int Rows, int Inputs, int ValueBits, typename Values, typename Take>
HEXINFER_INLINE void group_tile(const std::int8_t* rows, Index stride, Values values, Take take) {
  constexpr int kChains = Rows == 1 ? 2 : 1, kStep = 4 * kChains;
  constexpr int kInputsEach = Codes::kCount / kPanel, kVectors = kStep / kInputsEach;
  RowSums<Inputs, ValueBits, kChains> sums[Rows];
  HEXINFER_UNROLL
  for (int first = 0; first < Inputs; first += kStep) {
    Codes codes[kVectors];
    HEXINFER_UNROLL
    for (int v = 0; v < kVectors; ++v) codes[v] = values((first + v * kInputsEach) * kPanel);
    HEXINFER_UNROLL
    for (const Codes& each : codes) finish(each.get());
    unrolled<kStep>([&](auto place) __attribute__((always_inline)) {
      const int k = first + place.value;
      const PanelBytes bytes =
          codes[place.value / kInputsEach].template of_input<place.value % kInputsEach>();
      HEXINFER_UNROLL
      for (int row = 0; row < Rows; ++row) sums[row].add(k, rows[row * stride + k], bytes);
    });
    HEXINFER_UNROLL
    for (auto& each : sums) each.end_step(first + kStep);
  }
  PanelFloats floats[Rows];
  HEXINFER_UNROLL
  for (int row = 0; row < Rows; ++row) floats[row] = sums[row].floats();
  take(0, floats);
}

}  // namespace
}  // namespace hexinfer

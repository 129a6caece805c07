// RVV's int8 micro-kernel: sums[Rows][32] = rows[Rows][inputs] x panel[inputs][32].
//
// RVV has no dot product, so lanes are output channels and nothing is ever reduced. An input's 32
// weights are widened to 16 bits once, and each row then spends one scalar load and one vwmacc on
// them. The sums fill whole registers at every length up to 1024 bits.
#pragma once

#include "isa/rvv.h"

namespace hexinfer {
namespace {

using Int8Input = std::int8_t;
constexpr Index kInt8Group = 1;

using PanelWeights = RVV_TYPE(64, vint16);
using PanelSums = RVV_TYPE(128, vint32);
typedef PanelSums SizedPanelSums
    __attribute__((riscv_rvv_vector_bits(kVectorBits > 1024 ? kVectorBits : 1024)));

template <int Rows>
HEXINFER_INLINE void multiply_add(SizedPanelSums* sums, const Int8Input* column, Index stride,
                                  PanelWeights weights) {
  HEXINFER_UNROLL
  for (int row = 0; row < Rows; ++row)
    sums[row] = __riscv_vwmacc(PanelSums(sums[row]), column[row * stride], weights, kPanel);
}

template <int Rows>
void int8_tile(const Int8Input* rows, Index stride, const std::int8_t* panel, Index inputs,
               std::int32_t* sums, Prefetcher ahead) {
  // A lone row sums its even and odd inputs apart, or each vwmacc would wait for the one before.
  constexpr int kChains = Rows == 1 ? 2 : 1;
  SizedPanelSums totals[kChains * Rows];
  SizedPanelSums *even = totals, *odd = totals + (kChains - 1) * Rows;
  HEXINFER_UNROLL
  for (int i = 0; i < kChains * Rows; ++i) totals[i] = RVV(128, vmv_v_x_i32)(0, kPanel);
  for (const Int8Input* end = rows + inputs; rows < end; rows += kLanes) {
    ahead.advance();
    HEXINFER_UNROLL
    for (Index k = 0; k < kLanes; k += 2, panel += 2 * kPanel) {
#if __riscv_v_fixed_vlen <= 512
      if constexpr (kVectorBits > 128 || Rows < 3) {
        const auto both = __riscv_vwcvt_x(RVV(64, vle8_v_i8)(panel, 2 * kPanel), 2 * kPanel);
        multiply_add<Rows>(even, rows + k, stride, RVV(64, vget_i16)(both, 0));
        multiply_add<Rows>(odd, rows + k + 1, stride, RVV(64, vget_i16)(both, 1));
        continue;
      }
#endif
      multiply_add<Rows>(even, rows + k, stride,
                         __riscv_vwcvt_x(RVV(32, vle8_v_i8)(panel, kPanel), kPanel));
      multiply_add<Rows>(odd, rows + k + 1, stride,
                         __riscv_vwcvt_x(RVV(32, vle8_v_i8)(panel + kPanel, kPanel), kPanel));
    }
  }
  if constexpr (kChains == 2) *even = __riscv_vadd(PanelSums(*even), PanelSums(*odd), kPanel);
  HEXINFER_UNROLL
  for (int row = 0; row < Rows; ++row)
    __riscv_vse32(sums + row * kPanel, PanelSums(totals[row]), kPanel);
}

}  // namespace
}  // namespace hexinfer

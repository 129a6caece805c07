// The ISA for any processor. Its types and its int8 micro-kernel define every other ISA's.
#pragma once

#include "isa/portable_types.h"

namespace hexinfer {
namespace {

constexpr int kTileRows = 4;
constexpr int kAccumulators = 4;  // FP32Vec16 sums that stay in registers

// How a quantised input is stored: int8_t, int16_t, or uint8_t for plus 128.
using Int8Input = std::int8_t;
// Compilers turn a sum over this many neighbours into their target's dot-product instruction.
constexpr Index kInt8Group = 16;

// sums[Rows][kPanel] = rows x panel, exactly. `inputs` is a multiple of kLanes.
template <int Rows>
void int8_tile(const Int8Input* rows, Index stride, const std::int8_t* panel, Index inputs,
               std::int32_t* sums, Prefetcher ahead) {
  std::int32_t totals[Rows][kPanel] = {};
  for (Index k = 0; k < inputs; k += kInt8Group, panel += kPanel * kInt8Group) {
    ahead.advance();
    for (int row = 0; row < Rows; ++row) {
      for (Index channel = 0; channel < kPanel; ++channel) {
        std::int32_t sum = 0;
        HEXINFER_ROLLED
        for (Index i = 0; i < kInt8Group; ++i) {
          sum += rows[row * stride + k + i] * panel[channel * kInt8Group + i];
        }
        totals[row][channel] += sum;
      }
    }
  }
  __builtin_memcpy(sums, totals, sizeof totals);
}

}  // namespace
}  // namespace hexinfer

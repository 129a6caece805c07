// The float micro-kernel, which linear layers and both of attention's products share.
//
// out[Rows][kPanel] = rows[Rows][inputs] x panel[inputs][kPanel]. Lanes are output channels, so
// each sum runs through its inputs in order, whatever the tile's height or the vector's width.
#pragma once

#include "kernels/math.h"

namespace hexinfer {
namespace {

template <int Rows, typename W>
void float_tile(const float* rows, Index stride, const W* panel, Index inputs, float* out,
                Index out_stride, Prefetcher ahead) {
  constexpr int kVectors = 2 * Rows + 2 <= kAccumulators ? 2 : 1;
  for (Index first = 0; first < kPanel; first += kVectors * kLanes, ahead.lines = 0) {
    FP32Vec16 sums[Rows][kVectors];
    HEXINFER_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) sums[i / kVectors][i % kVectors] = all(0);
    const Index run = ahead.lines ? kLanes : inputs;
    for (Index chunk = 0; chunk < inputs; chunk += run) {
      ahead.advance();
      const Index end = least(inputs, chunk + run);
      for (Index k = chunk; k < end; ++k) {
        FP32Vec16 weights[kVectors];
        HEXINFER_UNROLL
        for (int v = 0; v < kVectors; ++v)
          weights[v] = load(panel + k * kPanel + first + v * kLanes);
        HEXINFER_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const float input = rows[row * stride + k];
          HEXINFER_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[row][v] = fma(input, weights[v], sums[row][v]);
        }
      }
    }
    HEXINFER_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i)
      sums[i / kVectors][i % kVectors].store(out + i / kVectors * out_stride + first +
                                             i % kVectors * kLanes);
  }
}

template <typename W>
void float_matmul(Index count, const float* rows, Index stride, const W* panel, Index inputs,
                  float* out, Index out_stride, Prefetcher ahead = {}) {
  with_count<kTileRows>(count, [&](auto height) {
    float_tile<height.value>(rows, stride, panel, inputs, out, out_stride, ahead);
  });
}

}  // namespace
}  // namespace hexinfer

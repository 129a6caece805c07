// Float rows times one chunk of an FP8 panel, whose slices lie as [inputs][kPanel].
//
// A run of inputs is summed in order, and then scaled into the totals.
#pragma once

#include "kernels/float_tile.h"
#include "kernels/groups/tiles.h"

namespace hexinfer {
namespace {

// As floats, so many slices of weights fill half of the nearest cache.
constexpr Index kFp8RunSlices = 4;

HEXINFER_INLINE void add_run(const float* sums, Index rows, const float* scales, float* totals) {
  for (Index i = 0; i < rows * kPanel; i += kLanes)
    fma(load(sums + i), load(scales + i % kPanel), load(totals + i)).store(totals + i);
}

inline void multiply_fp8(const ChunkRows& at, Index rows, const Chunk& chunk) {
  constexpr Index stride = kFloatChunkBytes / sizeof(float);
  const Index run = least(kFp8RunSlices, (Index{1} << at.group_shift) / kSlice);
  ChunkFetcher ahead(chunk, 1);
  SliceCursor cursor(chunk);
  const auto next_slice = [&]() __attribute__((always_inline)) {
    const auto* codes = reinterpret_cast<const E4M3*>(cursor.get());
    ahead.fetch(cursor, 8), cursor.advance();
    return codes;
  };
  for (Index first = 0; first < chunk.slices; first += run) {
    const Index inputs = least(run, chunk.slices - first) * kSlice;
    const float* x = reinterpret_cast<const float*>(at.rows) + first * kSlice;
    const float* scales = at.scales.scales + (first * kSlice >> at.group_shift) * kPanel;
    alignas(64) float weights[kFp8RunSlices * kSliceCodes], sums[kTileRows * kPanel];
    if (rows == 1) {
      FP32Vec16 left = all(0), right = all(0);
      for (Index k = 0; k < inputs; k += kSlice) {
        const E4M3* codes = next_slice();
        for (Index i = k; i < k + kSlice; ++i, codes += kPanel)
          left = fma(x[i], load(codes), left), right = fma(x[i], load(codes + kLanes), right);
      }
      left.store(sums), right.store(sums + kLanes);
      add_run(sums, 1, scales, at.totals);
      continue;
    }
    for (Index k = 0; k < inputs; k += kSlice) {
      const E4M3* codes = next_slice();
      for (Index i = 0; i < kSliceCodes; i += kLanes)
        load(codes + i).store(weights + k * kPanel + i);
    }
    for (Index row = 0; row < rows; row += kTileRows) {
      const Index height = least(kTileRows, rows - row);
      float_matmul(height, x + row * stride, stride, weights, inputs, sums, kPanel);
      add_run(sums, height, scales, at.totals + row * kPanel);
    }
  }
}

}  // namespace
}  // namespace hexinfer

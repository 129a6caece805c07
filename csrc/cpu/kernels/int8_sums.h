// An int8 layer whose inputs are spread over ranks. These are the steps of linear.h, taken apart
// where the ranks must meet, so they round as it does.
#pragma once

#include "kernels/linear.h"

namespace hexinfer {
namespace {

void extremes(const float* x, Index inputs, Index rotation, float* work, float* out) {
  const Index count = padded(inputs, kLanes);
  all(0).store(work + count - kLanes);
  __builtin_memcpy(work, x, std::size_t(inputs) * sizeof(float));
  rotate(work, count, rotation);
  const Reach reach = reach_of(work, count);
  out[0] = reach.finite ? -reach.below : __builtin_nanf("");
  out[1] = reach.finite ? reach.above : __builtin_nanf("");
}

inline void write_sums(const LinearArgs& args, const Tile& tile, TileSums sums) {
  const Index first_column = tile.panel * kPanel;
  const Index columns = least(kPanel, args.outputs - first_column);
  for (Index i = 0; i < tile.rows; ++i) {
    const Index row = tile.first_row + i;
    alignas(64) std::int32_t exact[kPanel];
    for (Index first = 0; first < kPanel; first += kLanes)
      centre(sums.values + i * sums.stride + first, args.main.row_scales[row], args.main.panels,
             first_column + first, exact + first);
    float* out = args.out + row * args.out_stride + first_column;
    if (columns == kPanel)
      __builtin_memcpy(out, exact, sizeof(exact));
    else
      __builtin_memcpy(out, exact, std::size_t(columns) * sizeof(std::int32_t));
  }
}

void linear_sums(const LinearArgs& args, Index panel, Index first_row, Index end_row) {
  Tile tile = {panel, first_row, 0, 0, (end_row - first_row + kTileRows - 1) / kTileRows};
  for (; tile.first_row < end_row; tile.first_row += kTileRows, ++tile.number) {
    tile.rows = least(kTileRows, end_row - tile.first_row);
    alignas(64) std::int32_t own[kTileRows * kPanel];
    write_sums(args, tile, tile_sums(args.main, args.padded_inputs, tile, own));
  }
}

void finish_sums(const std::int32_t* sums, float scale, const Panels& panels, Index outputs,
                 const float* residual, float* out) {
  for (Index column = 0; column < outputs; column += kLanes) {
    const Index count = outputs - column;
    alignas(64) std::int32_t exact[kLanes] = {};
    if (count >= kLanes)
      __builtin_memcpy(exact, sums + column, sizeof(exact));
    else
      __builtin_memcpy(exact, sums + column, std::size_t(count) * sizeof(std::int32_t));
    FP32Vec16 y = scaled(exact, scale, panels, column);
    if (panels.bias) y = y + FP32Vec16::load(panels.bias + column);
    if (residual) y = y + load(residual + column, count);
    store(y, out + column, count);
  }
}

}  // namespace
}  // namespace hexinfer

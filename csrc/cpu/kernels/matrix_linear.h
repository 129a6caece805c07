// int8 linear layers on a matrix unit: rows[M][K] x panel[K / 4][32][4], as in linear.h.
//
// A strip of 32 rows x 32 channels is 2 x 2 tiles of sums. A step takes it through 64 inputs with
// four tile loads and four products, which is the best that eight tile registers allow. Half a
// panel's width is a weight tile as it lies, so the vector code reads the same panels.
//
// The vector units would idle meanwhile, so between steps they finish the strip before.
#pragma once

#include "kernels/int8_sums.h"
#include "kernels/linear.h"

namespace hexinfer {
namespace {

// Fewer rows are one register tile of the vector code, which keeps up with memory.
constexpr Index kLeastMatrixRows = 9;
// Half of L2. The tiles outrun L3 unless each panel that is fetched serves a hundred rows or more.
constexpr Index kMatrixBlockBytes = 1 << 20;

constexpr Index kStripRows = 2 * kTileHeight;
constexpr Index kStepInputs = kTileRowBytes;
constexpr Index kStepBytes = kStepInputs * kPanel;
static_assert(Int8Input(-1) == 255 && kInt8Group == 4 && kPanel == 2 * kLanes);

enum TileRegister {
  kTopLeft,
  kTopRight,
  kBottomLeft,
  kBottomRight,
  kTopInputs,
  kBottomInputs,
  kLeftWeights,
  kRightWeights,
};

// Tiles are exactly as high as the strip, so that no row past the last is read.
constexpr TileConfig strip_config(Index rows) {
  const Index top = least(rows, kTileHeight), bottom = rows - top;
  const Index heights[] = {top, top, bottom, bottom, top, bottom, kTileHeight, kTileHeight};
  TileConfig config;
  for (int tile = kTopLeft; tile <= kRightWeights; ++tile) {
    config.rows[tile] = std::uint8_t(heights[tile]);
    config.row_bytes[tile] = heights[tile] ? kTileRowBytes : 0;
  }
  return config;
}

inline void configure_strip(Index rows) {
  static constexpr struct Configs {
    TileConfig of[kStripRows];
    constexpr Configs() {
      for (Index i = 0; i < kStripRows; ++i) of[i] = strip_config(i + 1);
    }
  } configs;
  configure_tiles(configs.of[rows - 1]);
}

// Tile registers are not renamed, so they are loaded in the order that the last step freed them.
// The rows are streamed, which lets a short panel stay in L1 from one strip to the next.
HEXINFER_INLINE void multiply_step(const std::byte* rows, Index stride, const std::byte* weights,
                                   bool tall) {
  stream_tile<kTopInputs>(rows, stride);
  load_tile<kLeftWeights>(weights, 2 * kTileRowBytes);
  multiply_tiles<kTopLeft, kTopInputs, kLeftWeights>();
  load_tile<kRightWeights>(weights + kTileRowBytes, 2 * kTileRowBytes);
  multiply_tiles<kTopRight, kTopInputs, kRightWeights>();
  if (!tall) return;
  stream_tile<kBottomInputs>(rows + kTileHeight * stride, stride);
  multiply_tiles<kBottomLeft, kBottomInputs, kLeftWeights>();
  multiply_tiles<kBottomRight, kBottomInputs, kRightWeights>();
}

// sums[strip.rows][kPanel] = rows x panel, exactly. Calls `meanwhile` after each whole step.
template <typename Meanwhile>
HEXINFER_INLINE void multiply_strip(const Factor& factor, Index inputs, const Tile& strip,
                                    std::int32_t* sums, Meanwhile meanwhile) {
  const bool tall = strip.rows > kTileHeight;
  const Index stride = factor.row_stride;
  const std::byte* rows = factor.rows + strip.first_row * stride;
  const std::byte* panel = factor.panels.values + strip.panel * factor.panels.stride;
  Prefetcher ahead = prefetcher(factor.panels, inputs, 1, strip, kStepInputs);

  zero_tile<kTopLeft>(), zero_tile<kTopRight>();
  if (tall) zero_tile<kBottomLeft>(), zero_tile<kBottomRight>();
  Index k = 0;
  for (; k + kStepInputs <= inputs; k += kStepInputs) {
    multiply_step(rows + k, stride, panel + k * kPanel, tall);
    ahead.advance();
    meanwhile();
  }
  if (k < inputs) {
    // The panel ends within this step. The rows fill their cache line, and zeros cancel its rest.
    alignas(64) std::byte last[kStepBytes] = {};
    __builtin_memcpy(last, panel + k * kPanel, std::size_t((inputs - k) * kPanel));
    multiply_step(rows + k, stride, last, tall);
  }

  constexpr Index kSumStride = kPanel * sizeof(std::int32_t);
  store_tile<kTopLeft>(sums, kSumStride);
  store_tile<kTopRight>(sums + kLanes, kSumStride);
  if (!tall) return;
  store_tile<kBottomLeft>(sums + kTileHeight * kPanel, kSumStride);
  store_tile<kBottomRight>(sums + kTileHeight * kPanel + kLanes, kSumStride);
}

struct StripSums {
  alignas(64) std::int32_t main[kStripRows * kPanel], up[kStripRows * kPanel];
};

HEXINFER_INLINE FP32Vec16 layer_value(const Factor& factor, const std::int32_t* sums, Index row,
                                      Index column) {
  const FP32Vec16 y = dequantize(sums, factor.row_scales[row], factor.panels, column);
  return factor.panels.bias ? y + FP32Vec16::load(factor.panels.bias + column) : y;
}

// Turns the sums of a panel's rows into outputs, in order, some time after they are made.
class Finisher {
 public:
  Finisher(const LinearArgs& args, Index panel, Index first_row, Index end_row)
      : args_(args), panel_(panel), first_row_(first_row), count_(end_row - first_row) {}

  // Strips take turns, so that one is made while the other is finished.
  StripSums& sums_of(Index strip) { return sums_[strip % 2]; }

  // Goes on until `count` of the rows are done.
  HEXINFER_INLINE void finish(Index count) {
    const Index first_column = panel_ * kPanel;
    const Index end_column = least(args_.outputs, first_column + kPanel);
    for (; done_ < count; ++done_) {
      const StripSums& sums = sums_of(done_ / kStripRows);
      const Index row = first_row_ + done_;
      for (Index column = first_column; column < end_column; column += kLanes) {
        const Index place = done_ % kStripRows * kPanel + column - first_column;
        FP32Vec16 y = layer_value(args_.main, sums.main + place, row, column);
        if (args_.gated)
          y = gate(args_.activation, y, layer_value(args_.up, sums.up + place, row, column));
        write_output(args_, y, row, column);
      }
      if (done_ + kStripRows < count_) prefetch_outputs(args_, panel_, row + kStripRows);
    }
  }

  Index done() const { return done_; }

 private:
  const LinearArgs& args_;
  const Index panel_, first_row_, count_;
  Index done_ = 0;
  StripSums sums_[2];
};

// The tiles are set up and released in every call: other libraries use them on the same threads.
void matrix_linear(const LinearArgs& args, Index panel, Index first_row, Index end_row) {
  const Index rows = end_row - first_row, layers = args.gated ? 2 : 1;
  const Index steps = layers * most(1, args.padded_inputs / kStepInputs);
  const Index rows_per_step = (kStripRows + steps - 1) / steps;
  prefetch_scales(args.main.panels, panel);
  if (args.gated) prefetch_scales(args.up.panels, panel);
  for (Index row = first_row; row < least(end_row, first_row + kStripRows); ++row)
    prefetch_outputs(args, panel, row);

  Finisher finisher(args, panel, first_row, end_row);
  Tile strip = {panel, first_row, 0, 0, (rows + kStripRows - 1) / kStripRows};
  for (; strip.first_row < end_row; strip.first_row += kStripRows, ++strip.number) {
    const Index made = strip.first_row - first_row, height = least(kStripRows, rows - made);
    if (height != strip.rows) configure_strip(height);
    strip.rows = height;
    StripSums& sums = finisher.sums_of(strip.number);
    for (Index layer = 0; layer < layers; ++layer)
      multiply_strip(layer ? args.up : args.main, args.padded_inputs, strip,
                     layer ? sums.up : sums.main,
                     [&] { finisher.finish(least(made, finisher.done() + rows_per_step)); });
    finisher.finish(made);
  }
  finisher.finish(rows);
  release_tiles();
}

void matrix_sums(const LinearArgs& args, Index panel, Index first_row, Index end_row) {
  Tile strip = {panel, first_row, 0, 0, (end_row - first_row + kStripRows - 1) / kStripRows};
  for (; strip.first_row < end_row; strip.first_row += kStripRows, ++strip.number) {
    const Index height = least(kStripRows, end_row - strip.first_row);
    if (height != strip.rows) configure_strip(height);
    strip.rows = height;
    alignas(64) std::int32_t sums[kStripRows * kPanel];
    multiply_strip(args.main, args.padded_inputs, strip, sums, [] {});
    write_sums(args, strip, {sums, kPanel});
  }
  release_tiles();
}

constexpr MatrixUnit kMatrixUnit = {
    kLeastMatrixRows, kStripRows, kMatrixBlockBytes, {matrix_linear, matrix_sums}};

}  // namespace
}  // namespace hexinfer

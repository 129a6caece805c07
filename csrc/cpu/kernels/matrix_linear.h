// Linear layers on a matrix unit, with int8 or paired bfloat16 weights W, a strip of rows at a
// time.
//
// The vector code reads the same int8 panels, and gets the same sums. It could not match
// bfloat16's, so even one row of those comes here.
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
// Its rows are twice as long, so fewer of them share a panel.
constexpr Index kBfloat16BlockBytes = 5 << 18;

// sums[strip.rows][kPanel] = rows x panel. Calls `meanwhile` after each whole step. The rows are
// streamed, which lets a short panel stay in L1 from one strip to the next.
template <typename W, typename Sum, typename Meanwhile>
HEXINFER_INLINE void multiply_strip(const Factor& factor, Index padded_inputs, const Tile& strip,
                                    Sum* sums, Meanwhile meanwhile) {
  const Index inputs = padded_inputs * Index{sizeof(W)};  // in bytes
  const bool tall = strip.rows > kTileHeight;
  const Index stride = factor.row_stride;
  const std::byte* rows = factor.rows + strip.first_row * stride;
  const std::byte* panel = factor.panels.values + strip.panel * factor.panels.stride;
  Prefetcher ahead = prefetcher(factor.panels, inputs, 1, strip, kTileRowBytes);
  // Decoding is bound by memory, and a tile load waits for the last of its lines.
  const bool into_l1 = sizeof(W) > 1 && strip.tiles == 1;
  if (into_l1) ahead.next += kReadAhead;

  zero_strip(tall);
  Index k = 0;
  for (; k + kTileRowBytes <= inputs; k += kTileRowBytes) {
    multiply_step<W, Kept::panel>(rows + k, stride, panel + k * kPanel, tall);
    into_l1 ? ahead.advance<1>() : ahead.advance();
    meanwhile();
  }
  if (k < inputs) {
    // The panel ends within this step. The rows fill their cache line, and zeros cancel its rest.
    alignas(64) std::byte last[kStepBytes] = {};
    __builtin_memcpy(last, panel + k * kPanel, std::size_t((inputs - k) * kPanel));
    multiply_step<W, Kept::panel>(rows + k, stride, last, tall);
  }
  store_strip(sums, kPanel, tall);
}

template <typename Sum>
struct StripSums {
  alignas(64) Sum main[kStripRows * kPanel], up[kStripRows * kPanel];
};

HEXINFER_INLINE FP32Vec16 product(const Factor& factor, const std::int32_t* sums, Index row,
                                  Index column) {
  return dequantize(sums, factor.row_scales[row], factor.panels, column);
}

HEXINFER_INLINE FP32Vec16 product(const Factor&, const float* sums, Index, Index) {
  return load(sums);
}

template <typename Sum>
HEXINFER_INLINE FP32Vec16 layer_value(const Factor& factor, const Sum* sums, Index row,
                                      Index column) {
  const FP32Vec16 y = product(factor, sums, row, column);
  return factor.panels.bias ? y + FP32Vec16::load(factor.panels.bias + column) : y;
}

// Turns the sums of a panel's rows into outputs, in order, some time after they are made.
template <typename Sum>
class Finisher {
 public:
  Finisher(const LinearArgs& args, Index panel, Index first_row, Index end_row)
      : args_(args), panel_(panel), first_row_(first_row), count_(end_row - first_row) {}

  // Strips take turns, so that one is made while the other is finished.
  StripSums<Sum>& sums_of(Index strip) { return sums_[strip % 2]; }

  // Goes on until `count` of the rows are done.
  HEXINFER_INLINE void finish(Index count) {
    const Index first_column = panel_ * kPanel;
    const Index end_column = least(args_.outputs, first_column + kPanel);
    for (; done_ < count; ++done_) {
      const StripSums<Sum>& sums = sums_of(done_ / kStripRows);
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
  StripSums<Sum> sums_[2];
};

// The tiles are set up and released in every call: other libraries use them on the same threads.
template <typename W, typename Sum>
void matrix_linear(const LinearArgs& args, Index panel, Index first_row, Index end_row) {
  const Index rows = end_row - first_row, layers = args.gated ? 2 : 1;
  const Index steps = layers * most(1, args.padded_inputs * Index{sizeof(W)} / kTileRowBytes);
  const Index rows_per_step = (kStripRows + steps - 1) / steps;
  for (Index layer = 0; sizeof(W) == 1 && layer < layers; ++layer)
    prefetch_scales((layer ? args.up : args.main).panels, panel);
  for (Index row = first_row; row < least(end_row, first_row + kStripRows); ++row)
    prefetch_outputs(args, panel, row);

  Finisher<Sum> finisher(args, panel, first_row, end_row);
  Tile strip = {panel, first_row, 0, 0, (rows + kStripRows - 1) / kStripRows};
  for (; strip.first_row < end_row; strip.first_row += kStripRows, ++strip.number) {
    const Index made = strip.first_row - first_row, height = least(kStripRows, rows - made);
    if (height != strip.rows) configure_strip(height);
    strip.rows = height;
    StripSums<Sum>& sums = finisher.sums_of(strip.number);
    for (Index layer = 0; layer < layers; ++layer)
      multiply_strip<W>(layer ? args.up : args.main, args.padded_inputs, strip,
                        layer ? sums.up : sums.main,
                        [&] { finisher.finish(least(made, finisher.done() + rows_per_step)); });
    finisher.finish(made);
  }
  finisher.finish(rows);
  release_tiles();
}

template <typename W>
void matrix_sums(const LinearArgs& args, Index panel, Index first_row, Index end_row) {
  Tile strip = {panel, first_row, 0, 0, (end_row - first_row + kStripRows - 1) / kStripRows};
  for (; strip.first_row < end_row; strip.first_row += kStripRows, ++strip.number) {
    const Index height = least(kStripRows, end_row - strip.first_row);
    if (height != strip.rows) configure_strip(height);
    strip.rows = height;
    if constexpr (sizeof(W) == 1) {
      alignas(64) std::int32_t sums[kStripRows * kPanel];
      multiply_strip<W>(args.main, args.padded_inputs, strip, sums, [] {});
      write_sums(args, strip, {sums, kPanel});
    } else {
      float* sums = args.out + (strip.first_row - first_row) * kPanel;
      multiply_strip<W>(args.main, args.padded_inputs, strip, sums, [] {});
    }
  }
  release_tiles();
}

constexpr MatrixUnit kMatrixUnit = {
    kLeastMatrixRows,
    kStripRows,
    kMatrixBlockBytes,
    {matrix_linear<std::int8_t, std::int32_t>, matrix_sums<std::int8_t>}};
constexpr MatrixUnit kBfloat16Unit = {
    1, kStripRows, kBfloat16BlockBytes, {matrix_linear<BFloat, float>, matrix_sums<BFloat>}};

}  // namespace
}  // namespace hexinfer

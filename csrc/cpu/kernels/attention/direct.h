// A segment of a 16-bit cache, for one register tile of rows, as in decoding.
//
// So few rows would not repay writing panels, so keys and values are widened in registers. Each sum
// still runs through its inputs in order, and has the bits of widened.h's.
#pragma once

#include "kernels/attention/heads.h"

namespace hexinfer {
namespace {

template <typename T>
struct DirectSegment : AttendTask {
  static constexpr Index kRows = kTileRows;
  SegmentHeads<T> heads;

  explicit DirectSegment(const AttendTask& task) : AttendTask(task) {}

  void take_queries(Index) const {}
  bool take(Index base, Span span) { return heads.locate(layer, tile, base, span); }

  void score(Index, Index rows, Span span) const {
    with_count<kRows>(rows, [&](auto height) { score_rows<height.value>(span); });
  }

  void mix(Index rows, Span span, float* partials) const {
    with_count<kRows>(rows, [&](auto height) { mix_rows<height.value>(span, partials); });
  }

 private:
  template <int Rows>
  __attribute__((noinline)) void score_rows(Span span) const {
    const Index size = layer.size;
    auto ahead = heads.beside_keys();
    for (Index first = span.first / kLanes * kLanes; first < span.end; first += kLanes) {
      FP32Vec16 sums[Rows];
      HEXINFER_UNROLL
      for (int row = 0; row < Rows; ++row) sums[row] = all(0);
      for (Index d = 0; d < size; d += kLanes) {
        ahead.advance(kLanes * kLanes);
        FP32Vec16 square[kLanes];
        HEXINFER_UNROLL
        for (Index i = 0; i < kLanes; ++i) square[i] = load(heads.keys[first + i] + d);
        transpose(square);
        HEXINFER_UNROLL
        for (Index i = 0; i < kLanes; ++i) {
          HEXINFER_UNROLL
          for (int row = 0; row < Rows; ++row)
            sums[row] = fma(queries(row)[d + i], square[i], sums[row]);
        }
      }
      HEXINFER_UNROLL
      for (int row = 0; row < Rows; ++row) sums[row].store(scores() + row * kSegment + first);
    }
  }

  template <int Rows>
  __attribute__((noinline)) void mix_rows(Span span, float* partials) const {
    constexpr int kVectors = 2 * Rows + 2 <= kAccumulators ? 2 : 1;
    constexpr Index kRun = 8;
    const float* weights = scores();
    auto ahead = heads.beside_values();
    for (Index d = 0; d < layer.size; d += kVectors * kLanes) {
      FP32Vec16 sums[Rows * kVectors];
      HEXINFER_UNROLL
      for (int i = 0; i < Rows * kVectors; ++i) sums[i] = all(0);
      for (Index first = span.first; first < span.end; first += kRun) {
        ahead.advance(kRun * kVectors * kLanes);
        for (Index k = first; k < least(span.end, first + kRun); ++k) {
          HEXINFER_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const FP32Vec16 value = load(heads.values[k] + d + v * kLanes);
            HEXINFER_UNROLL
            for (int row = 0; row < Rows; ++row) {
              FP32Vec16& sum = sums[row * kVectors + v];
              sum = fma(weights[row * kSegment + k], value, sum);
            }
          }
        }
      }
      HEXINFER_UNROLL
      for (int i = 0; i < Rows * kVectors; ++i)
        sums[i].store(partials + i / kVectors * places.record + d + i % kVectors * kLanes);
    }
  }
};

}  // namespace
}  // namespace hexinfer

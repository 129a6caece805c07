// A segment of a bfloat16 cache on a matrix unit, for strips of query rows.
//
// Keys and values become panels of pairs, as a linear layer's weights are, and the queries and the
// softmax's weights are rounded to bfloat16 where they lie. Decoding comes this way too, since the
// tiles sum in an order of their own. A step is 32 positions from a multiple of 32, and a masked
// one adds exactly 0, so a row's sums do not depend on the strip that it is in.
#pragma once

#include "kernels/attention/heads.h"
#include "kernels/strips.h"

namespace hexinfer {
namespace {

class MatrixSegment : public AttendTask {
 public:
  static constexpr Index kRows = kStripRows;

  explicit MatrixSegment(const AttendTask& task) : AttendTask(task) {}
  ~MatrixSegment() { release_tiles(); }

  void take_queries(Index rows) const {
    for (Index row = 0; row < rows; ++row) round_row(queries(row), layer.size, queries(row));
  }

  bool take(Index base, Span span) {
    if (!heads_.locate(layer, tile, base, span)) return false;
    pack_keys(whole_steps(span));
    pack_values(span);
    return true;
  }

  void score(Index first_row, Index rows, Span span) {
    if (rows != height_) configure_strip(height_ = rows);
    for (Index first = whole_steps(span).first; first < span.end; first += kPanel)
      multiply(queries(first_row), places.width, key_panel(first), places.width, scores() + first,
               kSegment);
  }

  void mix(Index rows, Span span, float* partials) const {
    const Span steps = whole_steps(span);
    const Index count = steps.end - steps.first;
    for (Index row = 0; row < rows; ++row) {
      float* weights = scores() + row * kSegment;
      // The softmax has written whole vectors, which may be half a step.
      if (span.first - steps.first >= kLanes) all(0).store(weights + steps.first);
      if (steps.end - span.end >= kLanes) all(0).store(weights + steps.end - kLanes);
      round_row(weights + steps.first, count, weights);
    }
    for (Index d = 0; d < places.width; d += kPanel)
      multiply(scores(), kSegment, value_pairs(d, steps.first), count, partials + d, places.record);
  }

 private:
  static constexpr Index kStep = kTileRowBytes / sizeof(BFloat);
  static_assert(kStep == kPanel);

  static Span whole_steps(Span span) {
    return {span.first / kStep * kStep, padded(span.end, kStep)};
  }

  // A float stands for each pair.
  float* key_panel(Index first) const { return work + places.keys + first * places.width / 2; }
  float* value_pairs(Index d, Index position) const {
    return work + places.values + (d * kSegment + position * kPanel) / 2;
  }

  // Calls `body` with a way to see kStep of a head's elements from `d` on, with 0 past its end.
  template <typename Body>
  HEXINFER_INLINE void with_elements(Index d, Body body) const {
    if (d + kStep <= layer.size) return body([d](const BFloat* head, BFloat*) { return head + d; });
    body([&](const BFloat* head, BFloat* spare) {
      for (Index i = 0; i < kStep; ++i) spare[i] = d + i < layer.size ? head[d + i] : BFloat{};
      return spare;
    });
  }

  void pack_keys(Span steps) const {
    auto ahead = heads_.beside_keys();
    for (Index first = steps.first; first < steps.end; first += kLanes) {
      float* panel = key_panel(first / kPanel * kPanel) + first % kPanel;
      for (Index d = 0; d < layer.size; d += kStep) {
        ahead.advance(kLanes * kStep);
        with_elements(d, [&](auto elements) {
          FP32Vec16 square[kLanes];
          BFloat spare[kStep];
          HEXINFER_UNROLL
          for (Index i = 0; i < kLanes; ++i)
            __builtin_memcpy(square + i, elements(heads_.keys[first + i], spare), sizeof spare);
          transpose(square);
          HEXINFER_UNROLL
          for (Index i = 0; i < kLanes; ++i) square[i].store(panel + (d / 2 + i) * kPanel);
        });
      }
    }
  }

  // Those outside the span are 0, since a weight of 0 would not cancel a NaN.
  void pack_values(Span span) const {
    static constexpr BFloat zeros[kStep] = {};
    auto ahead = heads_.beside_values();
    const Span steps = whole_steps(span);
    for (Index first = steps.first; first < steps.end; first += 2) {
      ahead.advance(2 * layer.size);
      for (Index d = 0; d < layer.size; d += kStep) {
        with_elements(d, [&](auto elements) {
          BFloat spare[2][kStep];
          const auto value = [&](Index i) -> const BFloat* {
            return i < span.first || i >= span.end ? zeros
                                                   : elements(heads_.values[i], spare[i % 2]);
          };
          const BFloat *even = value(first), *odd = value(first + 1);
          float* pairs = value_pairs(d, first);
          pair_up(even, odd).store(pairs);
          pair_up(even + kLanes, odd + kLanes).store(pairs + kLanes);
        });
      }
    }
  }

  // out[height_][kPanel] = rows x panel. The rows are bfloat16, in the place of as many floats.
  void multiply(const float* rows, Index stride, const float* panel, Index inputs, float* out,
                Index out_stride) const {
    const bool tall = height_ > kTileHeight;
    zero_strip(tall);
    for (Index k = 0; k < inputs / 2; k += kStep / 2)
      multiply_step<BFloat, Kept::rows>(rows + k, stride * Index{sizeof(float)}, panel + k * kPanel,
                                        tall);
    store_strip(out, out_stride, tall);
  }

  SegmentHeads<BFloat> heads_;
  Index height_ = 0;  // that the tiles are set up for
};

}  // namespace
}  // namespace hexinfer

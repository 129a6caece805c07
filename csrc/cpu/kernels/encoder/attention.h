// Attention within one sequence of a packed batch, with no cache.
//
// Everything is transposed, so that a panel's 32 lanes are queries:
//   scores[keys][32] = keys[keys][size] x queries[size][32]
//   mixed[size][32] += values[size][keys] x weights[keys][32]
// Both are the float micro-kernel, a head of any size needs no padding, and the softmax never sums
// across lanes. Keys come in runs that start at multiples of 64, so a token's bits depend on its
// own sequence alone.
#pragma once

#include "kernels/encoder/abi.h"
#include "kernels/float_tile.h"

namespace hexinfer {
namespace {

constexpr Index kKeyRun = 64;
constexpr float kLog2E = 1.44269504f;

// The scratch space, as offsets in floats.
struct VarlenWork {
  Index width;
  Index keys = 0;  // [kKeyRun][width]
  Index values;    // [width][kKeyRun]
  Index scores;    // [kKeyRun][kPanel]
  Index partial;   // [width][kPanel]
  Index panels;    // a QueryPanel for each kPanel queries
  Index panel_size;

  explicit VarlenWork(Index size)
      : width(padded(size, kLanes)),
        values(kKeyRun * width),
        scores(2 * values),
        partial(scores + kKeyRun * kPanel),
        panels(partial + width * kPanel),
        panel_size((2 * width + 2) * kPanel) {}
};

struct QueryPanel {
  float *queries, *mixed;  // [width][kPanel]
  float *top, *total;      // [kPanel]: the highest score so far, and the sum of the weights

  QueryPanel(const VarlenWork& places, float* work, Index first)
      : queries(work + places.panels + first / kPanel * places.panel_size),
        mixed(queries + places.width * kPanel),
        top(mixed + places.width * kPanel),
        total(top + kPanel) {}
};

Index varlen_work(Index size) {
  const VarlenWork places(size);
  return places.panels + kVarlenQueries / kPanel * places.panel_size;
}

// out[padded size][lanes] = factor x rows[count][size], transposed. The spare lanes get zeros.
inline void rows_to_lanes(const float* rows, Index stride, Index count, Index size, float factor,
                          Index lanes, float* out, Index out_stride) {
  for (Index first = 0; first < lanes; first += kLanes) {
    for (Index d = 0; d < size; d += kLanes) {
      FP32Vec16 square[kLanes];
      HEXINFER_UNROLL
      for (Index i = 0; i < kLanes; ++i)
        square[i] = first + i < count ? load(rows + (first + i) * stride + d, size - d) : all(0);
      transpose(square);
      HEXINFER_UNROLL
      for (Index i = 0; i < kLanes; ++i)
        (square[i] * factor).store(out + (d + i) * out_stride + first);
    }
  }
}

inline void multiply_rows(Index count, const float* rows, Index stride, const float* panel,
                          Index inputs, float* out) {
  for (Index row = 0; row < count; row += kTileRows)
    float_matmul(least(kTileRows, count - row), rows + row * stride, stride, panel, inputs,
                 out + row * kPanel, kPanel);
}

// Key `ahead` of the run is the first that the panel's first query does not see.
inline void hide_later_keys(float* scores, Index keys, Index ahead) {
  for (Index key = most(ahead, 0); key < keys; ++key) {
    for (Index lane = 0; lane < kPanel; lane += kLanes) {
      float* at = scores + key * kPanel + lane;
      const FP32Vec16 last_blind = all(float(key - ahead - lane));
      if_less(last_blind, lane_numbers(), FP32Vec16::load(at), all(-kInfinity)).store(at);
    }
  }
}

// 2^x for x <= 0, within 2e-7, relatively. Like `exp`, it gives 0 where a product could be
// subnormal.
HEXINFER_INLINE FP32Vec16 exp2_of_negative(const FP32Vec16& x) {
  const FP32Vec16 exponent = x + all(kRounder + 127);
  const FP32Vec16 rest = x - (exponent - all(kRounder + 127));
  FP32Vec16 series = fma(all(0.00132647273f), rest, all(0.00967151299f));
  series = fma(series, rest, all(0.0555073358f));
  series = fma(series, rest, all(0.240222424f));
  series = fma(series, rest, all(0.693147004f));
  series = fma(series, rest, all(1));
  return if_less(x, all(-115), all(0), series * exponent.low_bits_as_exponent());
}

// Turns scores, in base 2, into weights. `decay` gets the factors for what was summed before.
inline void soften_lanes(float* scores, Index keys, Index lanes, const QueryPanel& panel,
                         float* decay) {
  for (Index lane = 0; lane < lanes; lane += kLanes) {
    const FP32Vec16 before = FP32Vec16::load(panel.top + lane);
    FP32Vec16 top = before, total = all(0);
    for (Index key = 0; key < keys; ++key) top = max(top, load(scores + key * kPanel + lane));
    for (Index key = 0; key < keys; ++key) {
      const FP32Vec16 weight = exp2_of_negative(load(scores + key * kPanel + lane) - top);
      weight.store(scores + key * kPanel + lane);
      total = total + weight;
    }
    const FP32Vec16 shrink = exp2_of_negative(before - top);
    fma(FP32Vec16::load(panel.total + lane), shrink, total).store(panel.total + lane);
    top.store(panel.top + lane);
    shrink.store(decay + lane);
  }
}

// The queries' panels share the fetching of the next run, which starts at `base`.
inline void prefetch_run(const VarlenTile& tile, Index first, Index base) {
  const Index panels = padded(tile.count, kPanel) / kPanel,
              end = least(tile.length, base + kKeyRun);
  for (Index key = base + first / kPanel; key < end; key += panels) {
    for (Index d = 0; d < tile.size; d += kLanes) {
      __builtin_prefetch(tile.keys + key * tile.key_stride + d, 0, 2);
      __builtin_prefetch(tile.values + key * tile.value_stride + d, 0, 2);
    }
  }
}

// Takes the panel of queries from `first` on through the run of keys from `base` on.
inline void fold_run(const VarlenTile& tile, Index first, Index base, Index keys,
                     const VarlenWork& places, float* work) {
  const Index position = tile.first + first, lanes = least(kPanel, tile.count - first);
  if (tile.causal) keys = least(keys, position + lanes - base);
  if (keys <= 0) return;
  const QueryPanel panel(places, work, first);
  float *scores = work + places.scores, *partial = work + places.partial;
  alignas(64) float decay[kPanel];
  multiply_rows(keys, work + places.keys, places.width, panel.queries, tile.size, scores);
  if (tile.causal) hide_later_keys(scores, keys, position + 1 - base);
  soften_lanes(scores, keys, lanes, panel, decay);
  multiply_rows(tile.size, work + places.values, kKeyRun, scores, keys,
                base ? partial : panel.mixed);
  for (Index lane = 0; base && lane < lanes; lane += kLanes) {
    const FP32Vec16 shrink = FP32Vec16::load(decay + lane);
    for (Index at = lane; at < tile.size * kPanel; at += kPanel)
      fma(FP32Vec16::load(panel.mixed + at), shrink, FP32Vec16::load(partial + at))
          .store(panel.mixed + at);
  }
}

inline void write_panel(const VarlenTile& tile, Index first, const QueryPanel& panel) {
  const Index lanes = least(kPanel, tile.count - first);
  for (Index lane = 0; lane < lanes; lane += kLanes) {
    const FP32Vec16 share = all(1) / FP32Vec16::load(panel.total + lane);
    float* out = tile.out + (tile.first + first + lane) * tile.out_stride;
    for (Index d = 0; d < tile.size; d += kLanes) {
      FP32Vec16 square[kLanes];
      HEXINFER_UNROLL
      for (Index i = 0; i < kLanes; ++i)
        square[i] =
            d + i < tile.size ? load(panel.mixed + (d + i) * kPanel + lane) * share : all(0);
      transpose(square);
      HEXINFER_UNROLL
      for (Index i = 0; i < kLanes; ++i)
        if (lane + i < lanes) store(square[i], out + i * tile.out_stride + d, tile.size - d);
    }
  }
}

void attend_varlen(const VarlenTile& tile, float* work) {
  const VarlenWork places(tile.size);
  for (Index first = 0; first < tile.count; first += kPanel) {
    const QueryPanel panel(places, work, first);
    rows_to_lanes(tile.queries + (tile.first + first) * tile.query_stride, tile.query_stride,
                  tile.count - first, tile.size, tile.scale * kLog2E, kPanel, panel.queries,
                  kPanel);
    for (Index lane = 0; lane < kPanel; lane += kLanes)
      all(-kInfinity).store(panel.top + lane), all(0).store(panel.total + lane);
  }
  const Index end = tile.causal ? tile.first + tile.count : tile.length;
  for (Index base = 0; base < end; base += kKeyRun) {
    const Index keys = least(kKeyRun, end - base);
    // Where they lie, a head's keys would compete for a few sets of the cache.
    for (Index key = 0; key < keys; ++key)
      for (Index d = 0; d < tile.size; d += kLanes)
        load(tile.keys + (base + key) * tile.key_stride + d, tile.size - d)
            .store(work + places.keys + key * places.width + d);
    rows_to_lanes(tile.values + base * tile.value_stride, tile.value_stride, keys, tile.size, 1,
                  keys, work + places.values, kKeyRun);
    for (Index first = 0; first < tile.count; first += kPanel) {
      prefetch_run(tile, first, base + kKeyRun);
      fold_run(tile, first, base, keys, places, work);
    }
  }
  for (Index first = 0; first < tile.count; first += kPanel)
    write_panel(tile, first, QueryPanel(places, work, first));
}

}  // namespace
}  // namespace hexinfer

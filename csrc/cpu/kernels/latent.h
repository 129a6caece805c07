// What latent attention adds to dense: a cached row is one token's latent and then its rotary key,
// and serves as every head's key and value. Each head's own matrices apply before and after.
#pragma once

#include "kernels/cache.h"
#include "kernels/float_tile.h"

namespace hexinfer {
namespace {

void write_latent(const Attention& layer, Index number, const float* row) {
  const Slot slot = {number / layer.block_size, number % layer.block_size};
  with_cache_type(layer.type, [&]<typename T>(T) {
    write_head<T>(layer.key, slot, 0, row, layer.latent_size);
    if (layer.size > layer.latent_size)
      write_head<T>(layer.value, slot, 0, row + layer.latent_size, layer.size - layer.latent_size);
  });
}

inline void read_plane(const CacheSide& side, Type type, Slot slot, Index size, float* out) {
  with_cache_type(type, [&]<typename T>(T) {
    const T* values = at<T>(side.values, slot, 0);
    for (Index i = 0; i < size; i += kLanes) {
      const FP32Vec16 stored = load(values + i, size - i);
      store(sizeof(T) == 1 ? stored * all(side.scale) : stored, out + i, size - i);
    }
  });
}

// Widens the 16 positions from `first` into rows[kLanes][stride]. Those from `end` on are zeros.
inline bool read_latents(const Attention& layer, const AttendTile& tile, Index first, Index end,
                         float* rows, Index stride) {
  for (Index position = first; position < first + kLanes; ++position, rows += stride) {
    for (Index i = position < end ? layer.size / kLanes * kLanes : 0; i < stride; i += kLanes)
      all(0).store(rows + i);
    if (position >= end) continue;
    const Index entry = tile.table[tile.selected ? position : position / layer.block_size];
    const Slot slot = {tile.selected ? entry / layer.block_size : entry,
                       (tile.selected ? entry : position) % layer.block_size};
    if (entry < 0 || slot.block >= layer.blocks) return false;
    read_plane(layer.key, layer.type, slot, layer.latent_size, rows);
    if (layer.size > layer.latent_size)
      read_plane(layer.value, layer.type, slot, layer.size - layer.latent_size,
                 rows + layer.latent_size);
  }
  return true;
}

// Makes rows[kLanes][stride] the 16 channels from `channel` of panels [][stride][kPanel].
inline void rows_to_channels(const float* rows, Index stride, float* panels, Index channel) {
  float* half = panels + channel / kPanel * stride * kPanel + channel % kPanel;
  for (Index first = 0; first < stride; first += kLanes) {
    FP32Vec16 square[kLanes];
    HEXINFER_UNROLL
    for (Index i = 0; i < kLanes; ++i) square[i] = load(rows + i * stride + first);
    transpose(square);
    HEXINFER_UNROLL
    for (Index i = 0; i < kLanes; ++i) square[i].store(half + (first + i) * kPanel);
  }
}

// Makes `row` the input `input` of panels [][inputs][kPanel].
inline void row_to_inputs(const float* row, Index width, float* panels, Index inputs, Index input) {
  for (Index i = 0; i < width; i += kLanes)
    load(row + i).store(panels + (i / kPanel * inputs + input) * kPanel + i % kPanel);
}

// The weights are widened into panels first, so that each sum runs through its inputs in order.
void head_matmul(const HeadMatmul& job, float* work) {
  const Index inputs = padded(job.inputs, kLanes), outputs = padded(job.outputs, kPanel);
  const Index rows = job.transposed ? job.outputs : job.inputs;
  const Index columns = job.transposed ? job.inputs : job.outputs;
  const Index stride = job.transposed ? inputs : outputs;
  float *panels = work, *staged = work + inputs * outputs;
  for (Index row = 0; row < (job.transposed ? outputs : rows); ++row) {
    float* own = staged + row % kLanes * stride;
    for (Index i = row < rows ? columns / kLanes * kLanes : 0; i < stride; i += kLanes)
      all(0).store(own + i);
    if (row < rows) widen(job.weights + row * job.weight_stride, job.type, columns, 1, own);
    if (!job.transposed)
      row_to_inputs(own, outputs, panels, inputs, row);
    else if (row % kLanes == kLanes - 1)
      rows_to_channels(staged, stride, panels, row + 1 - kLanes);
  }
  for (Index first = 0; first < job.outputs; first += kPanel) {
    for (Index row = 0; row < job.rows; row += kTileRows) {
      const Index count = least(kTileRows, job.rows - row);
      alignas(64) float sums[kTileRows * kPanel];
      float_matmul(count, job.x + row * job.x_stride, job.x_stride, panels + first * inputs,
                   job.inputs, sums, kPanel);
      for (Index i = 0; i < count; ++i)
        for (Index column = first; column < least(job.outputs, first + kPanel); column += kLanes)
          store(load(sums + i * kPanel + column - first),
                job.out + (row + i) * job.out_stride + column, job.outputs - column);
    }
  }
}

// A token's score of a position is the sum over the heads, in order, of weight * relu(query . key).
bool score_positions(const Attention& layer, const AttendTile& tile, const float* weights,
                     Index weight_stride, float* work) {
  const Index width = padded(layer.size, kLanes), end = tile.horizon + 1;
  float *panel = work, *staged = work + width * kPanel;
  for (Index first = tile.first_segment * kSegment; first < least(end, tile.end_segment * kSegment);
       first += kPanel) {
    for (Index half = 0; half < kPanel; half += kLanes) {
      if (!read_latents(layer, tile, first + half, end, staged, width)) return false;
      rows_to_channels(staged, width, panel, half);
    }
    for (Index token = 0; token < tile.tokens; ++token) {
      FP32Vec16 left = all(0), right = all(0);
      for (Index head = 0; head < layer.heads; head += kTileRows) {
        const Index count = least(kTileRows, layer.heads - head);
        alignas(64) float dots[kTileRows * kPanel];
        float_matmul(count, tile.queries + token * tile.query_stride + head * layer.size,
                     layer.size, panel, layer.size, dots, kPanel);
        for (Index i = 0; i < count; ++i) {
          const float weight = weights[token * weight_stride + head + i];
          left = fma(weight, max(load(dots + i * kPanel), all(0)), left);
          right = fma(weight, max(load(dots + i * kPanel + kLanes), all(0)), right);
        }
      }
      left.store(tile.out + token * tile.out_stride + first);
      right.store(tile.out + token * tile.out_stride + first + kLanes);
    }
  }
  return true;
}

}  // namespace
}  // namespace hexinfer

// A segment of any cache, widened into float panels so that both products are the micro-kernel's.
#pragma once

#include "kernels/attention/segment.h"

namespace hexinfer {
namespace {

// One token's key or value, as the cache has it.
template <typename T>
struct CachedHead {
  const T* values;
  float scale;

  static HEXINFER_INLINE CachedHead of(const CacheSide& side, Slot slot, Index head) {
    return {at<T>(side.values, slot, head),
            side.scales.data ? *at<float>(side.scales, slot, head) : side.scale};
  }

  HEXINFER_INLINE void prefetch(Index size) const {
    for (Index i = 0; i < size; i += 64 / Index{sizeof(T)}) __builtin_prefetch(values + i);
  }

  HEXINFER_INLINE FP32Vec16 read(const CacheSide&, Index first, Index size) const {
    const FP32Vec16 stored = load(values + first, size - first);
    if constexpr (sizeof(T) == 1) return stored * all(scale);
    return stored;
  }
};

// Calls `body` with a key and a value of the types that read this layer.
template <typename Body>
HEXINFER_INLINE bool with_heads(const Attention& layer, Body body) {
  if (layer.value.bits == 3) return body(PackedHead<3, true>{}, PackedHead<3, false>{});
  if (layer.key.bits == 3) return body(PackedHead<3, true>{}, PackedHead<4, false>{});
  if (layer.key.bits == 4) return body(PackedHead<4, true>{}, PackedHead<4, false>{});
  if (layer.value.bits == 4) return body(CachedHead<E4M3>{}, PackedHead<4, false>{});
  return with_cache_type(layer.type,
                         [&]<typename T>(T) { return body(CachedHead<T>{}, CachedHead<T>{}); });
}

template <typename Key, typename Value>
bool widen_segment(const Attention& layer, const AttendTile& tile, Index base, Span span,
                   const AttendWork& places, float* work) {
  Key keys[kSegment];
  Value values[kSegment];
  const auto locate = [&](Index i, Slot slot) {
    keys[i] = Key::of(layer.key, slot, tile.kv_head);
    values[i] = Value::of(layer.value, slot, tile.kv_head);
  };
  if (!for_each_slot(layer, tile, base, span, locate)) return false;
  fill_panels(keys, span);
  const Index size = layer.size;
  for (Index i = span.first; i < least(span.end, span.first + kPanel); ++i) keys[i].prefetch(size);
  for (Index first = span.first / kPanel * kPanel; first < padded(span.end, kPanel);
       first += kLanes) {
    for (Index i = most(first, span.first); i < least(first + kLanes, span.end); ++i) {
      values[i].prefetch(size);
      if (i + kPanel < span.end) keys[i + kPanel].prefetch(size);
    }
    float* panel = work + places.keys + first / kPanel * places.width * kPanel + first % kPanel;
    for (Index d = 0; d < size; d += kLanes) {
      FP32Vec16 square[kLanes];
      HEXINFER_UNROLL
      for (Index i = 0; i < kLanes; ++i) square[i] = keys[first + i].read(layer.key, d, size);
      transpose(square);
      HEXINFER_UNROLL
      for (Index i = 0; i < kLanes; ++i) square[i].store(panel + (d + i) * kPanel);
    }
  }
  for (Index d = 0; d < places.width; d += kLanes) {
    float* panel = work + places.values + d / kPanel * kSegment * kPanel + d % kPanel;
    for (Index i = span.first; i < span.end; ++i)
      (d < size ? values[i].read(layer.value, d, size) : all(0)).store(panel + i * kPanel);
  }
  return true;
}

// Each cached row is both a key and a value.
inline bool widen_latents(const Attention& layer, const AttendTile& tile, Index base, Span span,
                          const AttendWork& places, float* work) {
  float* rows = work + places.staged;
  for (Index first = 0; first < padded(span.end, kPanel); first += kLanes) {
    if (!read_latents(layer, tile, base + first, base + span.end, rows, places.width)) return false;
    rows_to_channels(rows, places.width, work + places.keys, first);
    for (Index i = 0; i < kLanes; ++i)
      row_to_inputs(rows + i * places.width, places.width, work + places.values, kSegment,
                    first + i);
  }
  return true;
}

struct WidenedSegment : AttendTask {
  // Several register tiles share each panel while it is in L1.
  static constexpr Index kRows = 3 * kTileRows;

  // Into the basis that the keys are stored in.
  void take_queries(Index rows) const {
    for (Index row = 0; layer.key.bits && row < rows; row += kTileRows) {
      const Index count = least(kTileRows, rows - row), width = places.width;
      float* spare = work + places.partials;
      rotate_heads(layer, count, queries(row), width, spare, width);
      for (Index i = 0; i < count * width; i += kLanes) load(spare + i).store(queries(row) + i);
    }
  }

  bool take(Index base, Span span) const {
    if (layer.latent_size) return widen_latents(layer, tile, base, span, places, work);
    return with_heads(layer, [&]<typename Key, typename Value>(Key, Value) {
      return widen_segment<Key, Value>(layer, tile, base, span, places, work);
    });
  }

  void score(Index first_row, Index rows, Span span) const {
    for (Index first = span.first / kPanel * kPanel; first < span.end; first += kPanel)
      multiply(rows, queries(first_row), places.width, work + places.keys + first * places.width,
               layer.size, scores() + first, kSegment);
  }

  void mix(Index rows, Span span, float* partials) const {
    for (Index d = 0; d < places.width; d += kPanel)
      multiply(rows, scores() + span.first, kSegment,
               work + places.values + d * kSegment + span.first * kPanel, span.end - span.first,
               partials + d, places.record);
  }

  static void multiply(Index count, const float* rows, Index stride, const float* panel,
                       Index inputs, float* out, Index out_stride) {
    for (Index row = 0; row < count; row += kTileRows)
      float_matmul(least(kTileRows, count - row), rows + row * stride, stride, panel, inputs,
                   out + row * out_stride, out_stride);
  }
};

}  // namespace
}  // namespace hexinfer

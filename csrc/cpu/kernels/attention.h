// Paged attention, for queries[tokens x group][size] of one KV head.
//
// Keys and values are taken a segment of 128 positions at a time, and widened into panels so that
// both products are the float micro-kernel. Each segment has its own softmax, and the segments'
// results are merged in order. Segments start at multiples of 128, so a token's sums depend on its
// position alone: not on its chunk, the block size, the layout, or how threads split the work.
#pragma once

#include "kernels/latent.h"

namespace hexinfer {
namespace {

// A partial result is the weighted sum of values, then the largest score, then the sum of weights.
Index partial_size(const Attention& layer) { return padded(layer.size, kPanel) + kLanes; }

// A sink is a score with no value, so a head's total starts as if it had seen that one key.
inline void start_total(const Attention& layer, Index head, float* total, Index width) {
  for (Index i = 0; i < width + kLanes; i += kLanes) all(0).store(total + i);
  total[width] = -kInfinity;
  if (layer.sinks) total[width] = layer.sinks[head], total[width + 1] = 1;
}

inline void merge_partial(float* total, const float* partial, Index width) {
  const bool larger = partial[width] > total[width];
  const FP32Vec16 shrink = exp(all(-__builtin_fabsf(partial[width] - total[width])));
  const float* kept = larger ? partial : total;
  const float* shrunk = larger ? total : partial;
  for (Index i = 0; i < width; i += kLanes)
    fma(FP32Vec16::load(shrunk + i), shrink, FP32Vec16::load(kept + i)).store(total + i);
  total[width + 1] = __builtin_fmaf(shrunk[width + 1], shrink.first(), kept[width + 1]);
  total[width] = kept[width];
}

inline void finish_partial(const float* total, Index size, float* out) {
  const FP32Vec16 weight = all(total[padded(size, kPanel) + 1]);
  for (Index i = 0; i < size; i += kLanes)
    store(FP32Vec16::load(total + i) / weight, out + i, size - i);
}

// Positions within a segment.
struct Span {
  Index first, end;
};

// The scratch space, as offsets in floats.
struct AttendWork {
  Index width, record;
  Index keys = 0;  // [kSegment / kPanel][width][kPanel]
  Index values;    // [width / kPanel][kSegment][kPanel]
  Index scores;    // [kTileRows][kSegment]
  Index partials;  // [kTileRows][record]
  Index queries;   // [rows][width]
  Index totals;    // [rows][record]
  Index staged;    // [kLanes][width], for latents
  Index end;

  AttendWork(const Attention& layer, Index rows)
      : width(padded(layer.size, kPanel)),
        record(partial_size(layer)),
        values(kSegment * width),
        scores(values + kSegment * width),
        partials(scores + kTileRows * kSegment),
        queries(partials + kTileRows * record),
        totals(queries + rows * width),
        staged(totals + rows * record),
        end(staged + kLanes * width) {}
};

Index attend_work(const Attention& layer, Index tokens) {
  return AttendWork(layer, tokens * (layer.heads / layer.kv_heads)).end;
}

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
bool locate(const Attention& layer, const AttendTile& tile, Index base, Span span, Key* keys,
            Value* values) {
  Index entry = (base + span.first) / layer.block_size,
        offset = (base + span.first) % layer.block_size;
  for (Index i = span.first; i < span.end; ++entry, offset = 0) {
    const Index block = tile.table[entry];
    if (block < 0 || block >= layer.blocks) return false;
    for (; offset < layer.block_size && i < span.end; ++offset, ++i) {
      keys[i] = Key::of(layer.key, {block, offset}, tile.kv_head);
      values[i] = Value::of(layer.value, {block, offset}, tile.kv_head);
    }
  }
  // Keys are read by whole panels. The spare lanes repeat a real key, and their scores are masked.
  for (Index i = span.first / kPanel * kPanel; i < span.first; ++i) keys[i] = keys[span.first];
  for (Index i = span.end; i < padded(span.end, kPanel); ++i) keys[i] = keys[span.first];
  return true;
}

template <typename Key, typename Value>
bool widen_segment(const Attention& layer, const AttendTile& tile, Index base, Span span,
                   const AttendWork& places, float* work) {
  Key keys[kSegment];
  Value values[kSegment];
  if (!locate(layer, tile, base, span, keys, values)) return false;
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

// Turns a row's scores into weights: 0 outside `seen`, for every position in `computed`.
inline void soften(float* scores, Span seen, Span computed, float* largest_and_sum) {
  const Index first = computed.first / kLanes * kLanes;
  FP32Vec16 top = all(-kInfinity), sum = all(0);
  for (Index i = first; i < computed.end; i += kLanes) {
    FP32Vec16 v = FP32Vec16::load(scores + i);
    if (i < seen.first || i + kLanes > seen.end) {
      v = if_less(lane_numbers(), all(float(seen.first - i)), all(-kInfinity), v);
      v = if_less(lane_numbers(), all(float(seen.end - i)), v, all(-kInfinity));
      v.store(scores + i);
    }
    top = max(top, v);
  }
  const float largest = max_of(top);
  for (Index i = first; i < computed.end; i += kLanes) {
    const FP32Vec16 weights = exp(FP32Vec16::load(scores + i) - all(largest));
    weights.store(scores + i);
    sum = sum + weights;
  }
  largest_and_sum[0] = largest;
  largest_and_sum[1] = sum_of(sum);
}

// What a token at `position` sees of the segment that starts at `base`.
HEXINFER_INLINE Span visible(const Attention& layer, Index base, Index position, Index horizon) {
  return {most(0, position + 1 - layer.window - base), least(kSegment, horizon + 1 - base)};
}

// Takes up to kTileRows query rows through the widened segment.
inline void attend_rows(const Attention& layer, const AttendTile& tile, Index segment,
                        Index first_row, Index rows, const AttendWork& places, float* work) {
  const Index group = layer.heads / layer.kv_heads, base = segment * kSegment;
  const Index width = places.width, record = places.record;
  Span seen[kTileRows];
  Index end = 0;
  for (Index i = 0, token = first_row / group, head = first_row % group; i < rows; ++i) {
    const Index position = tile.first_position + token;
    seen[i] = visible(layer, base, position, tile.horizons ? tile.horizons[token] : position);
    end = most(end, seen[i].end);
    if (++head == group) head = 0, ++token;
  }
  const Span span = {seen[0].first, end};
  if (span.first >= span.end) return;

  float* scores = work + places.scores;
  float* partials =
      tile.partials ? tile.partials + ((segment - tile.first_segment) * group + first_row) * record
                    : work + places.partials;
  for (Index first = span.first / kPanel * kPanel; first < span.end; first += kPanel)
    float_matmul(rows, work + places.queries + first_row * width, width,
                 work + places.keys + first * width, layer.size, scores + first, kSegment);
  for (Index i = 0; layer.softcap > 0 && i < rows; ++i) {
    for (Index first = span.first / kLanes * kLanes; first < span.end; first += kLanes) {
      float* at = scores + i * kSegment + first;
      softcap(FP32Vec16::load(at), layer.softcap).store(at);
    }
  }
  for (Index i = 0; i < rows; ++i)
    soften(scores + i * kSegment, seen[i], span, partials + i * record + width);
  for (Index d = 0; d < width; d += kPanel)
    float_matmul(rows, scores + span.first, kSegment,
                 work + places.values + d * kSegment + span.first * kPanel, span.end - span.first,
                 partials + d, record);
  for (Index i = 0; i < rows && !tile.partials; ++i)
    if (seen[i].first < seen[i].end)
      merge_partial(work + places.totals + (first_row + i) * record, partials + i * record, width);
}

// Into the basis that the keys are stored in.
inline void rotate_queries(const Attention& layer, Index rows, const AttendWork& places,
                           float* work) {
  for (Index row = 0; row < rows; row += kTileRows) {
    const Index count = least(kTileRows, rows - row), width = places.width;
    float *queries = work + places.queries + row * width, *spare = work + places.partials;
    rotate_heads(layer, count, queries, width, spare, width);
    for (Index i = 0; i < count * width; i += kLanes) FP32Vec16::load(spare + i).store(queries + i);
  }
}

bool attend(const Attention& layer, const AttendTile& tile, float* work) {
  const Index group = layer.heads / layer.kv_heads, rows = tile.tokens * group, size = layer.size;
  const AttendWork places(layer, rows);
  const auto head = [&](Index row) { return tile.kv_head * group + row % group; };
  for (Index row = 0; row < rows; ++row) {
    const float* query = tile.queries + row / group * tile.query_stride + head(row) * size;
    for (Index d = 0; d < size; d += kLanes)
      (load(query + d, size - d) * all(layer.scale))
          .store(work + places.queries + row * places.width + d);
    start_total(layer, head(row), work + places.totals + row * places.record, places.width);
  }
  if (layer.key.bits) rotate_queries(layer, rows, places, work);
  for (Index segment = tile.first_segment; segment < tile.end_segment; ++segment) {
    const Index base = segment * kSegment;
    const Span span = visible(layer, base, tile.first_position, tile.horizon);
    const auto widen_heads = [&]<typename Key, typename Value>(Key, Value) {
      return widen_segment<Key, Value>(layer, tile, base, span, places, work);
    };
    const bool found = layer.latent_size ? widen_latents(layer, tile, base, span, places, work)
                                         : with_heads(layer, widen_heads);
    if (!found) return false;
    for (Index row = 0; row < rows; row += kTileRows)
      attend_rows(layer, tile, segment, row, least(kTileRows, rows - row), places, work);
  }
  for (Index row = 0; row < rows && !tile.partials; ++row)
    finish_partial(work + places.totals + row * places.record, size,
                   tile.out + row / group * tile.out_stride + head(row) * size);
  return true;
}

// Finishes a token whose segments were attended to apart, exactly as `attend` would have.
void merge(const Attention& layer, const AttendTile& tile, float* total) {
  const Index group = layer.heads / layer.kv_heads, width = padded(layer.size, kPanel);
  for (Index head = 0; head < group; ++head) {
    start_total(layer, tile.kv_head * group + head, total, width);
    for (Index segment = 0; segment < tile.end_segment - tile.first_segment; ++segment)
      merge_partial(total, tile.partials + (segment * group + head) * partial_size(layer), width);
    finish_partial(total, layer.size, tile.out + (tile.kv_head * group + head) * layer.size);
  }
}

}  // namespace
}  // namespace hexinfer

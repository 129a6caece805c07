// Paged attention, for queries[tokens x group][size] of one KV head.
//
// Keys and values are taken a segment of 128 positions at a time, in one of the ways of attention/.
// Each segment has its own softmax, and the segments' results are merged in order. Segments start
// at multiples of 128, so a token's sums depend on its position alone: not on its chunk, the block
// size, the layout, or how threads split the work.
#pragma once

#include "kernels/attention/direct.h"
#include "kernels/attention/widened.h"
#ifdef HEXINFER_MATRIX_UNIT
#include "kernels/attention/matrix.h"
#endif

namespace hexinfer {
namespace {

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

template <typename Segment>
Index attend_work(const Attention& layer, Index tokens) {
  return AttendWork(layer, tokens * (layer.heads / layer.kv_heads), Segment::kRows).end;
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

// Takes as many query rows as it can at once through the segment that `cache` is at.
template <typename Segment>
void attend_rows(Segment& cache, Index segment, Index first_row, Index rows) {
  const auto [layer, tile, places, work] = static_cast<const AttendTask&>(cache);
  const Index group = layer.heads / layer.kv_heads, base = segment * kSegment;
  const Index width = places.width, record = places.record;
  Span seen[Segment::kRows];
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
  cache.score(first_row, rows, span);
  for (Index i = 0; layer.softcap > 0 && i < rows; ++i) {
    for (Index first = span.first / kLanes * kLanes; first < span.end; first += kLanes) {
      float* at = scores + i * kSegment + first;
      softcap(FP32Vec16::load(at), layer.softcap).store(at);
    }
  }
  for (Index i = 0; i < rows; ++i)
    soften(scores + i * kSegment, seen[i], span, partials + i * record + width);
  cache.mix(rows, span, partials);
  for (Index i = 0; i < rows && !tile.partials; ++i)
    if (seen[i].first < seen[i].end)
      merge_partial(work + places.totals + (first_row + i) * record, partials + i * record, width);
}

template <typename Segment>
bool attend_by(const Attention& layer, const AttendTile& tile, float* work) {
  const Index group = layer.heads / layer.kv_heads, rows = tile.tokens * group, size = layer.size;
  const AttendWork places(layer, rows, Segment::kRows);
  const auto head = [&](Index row) { return tile.kv_head * group + row % group; };
  for (Index row = 0; row < rows; ++row) {
    const float* query = tile.queries + row / group * tile.query_stride + head(row) * size;
    for (Index d = 0; d < size; d += kLanes)
      (load(query + d, size - d) * all(layer.scale))
          .store(work + places.queries + row * places.width + d);
    start_total(layer, head(row), work + places.totals + row * places.record, places.width);
  }
  Segment cache{AttendTask{layer, tile, places, work}};
  cache.take_queries(rows);
  for (Index segment = tile.first_segment; segment < tile.end_segment; ++segment) {
    const Index base = segment * kSegment;
    if (!cache.take(base, visible(layer, base, tile.first_position, tile.horizon))) return false;
    for (Index row = 0; row < rows; row += Segment::kRows)
      attend_rows(cache, segment, row, least(Segment::kRows, rows - row));
  }
  for (Index row = 0; row < rows && !tile.partials; ++row)
    finish_partial(work + places.totals + row * places.record, size,
                   tile.out + row / group * tile.out_stride + head(row) * size);
  return true;
}

inline bool is_dense(const Attention& layer, Type type) {
  return layer.type == type && !layer.latent_size;
}

bool attend(const Attention& layer, const AttendTile& tile, float* work) {
#ifdef HEXINFER_DIRECT_ATTENTION
  if (tile.tokens * layer.heads <= kTileRows * layer.kv_heads && layer.size % kPanel == 0) {
    if (is_dense(layer, Type::bf16)) return attend_by<DirectSegment<BFloat>>(layer, tile, work);
    if (is_dense(layer, Type::f16)) return attend_by<DirectSegment<Half>>(layer, tile, work);
  }
#endif
  return attend_by<WidenedSegment>(layer, tile, work);
}

#ifdef HEXINFER_MATRIX_UNIT
static_assert(MatrixSegment::kRows >= WidenedSegment::kRows, "Its scratch space serves both.");

bool matrix_attend(const Attention& layer, const AttendTile& tile, float* work) {
  return (is_dense(layer, Type::bf16) ? attend_by<MatrixSegment> : attend)(layer, tile, work);
}
#endif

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

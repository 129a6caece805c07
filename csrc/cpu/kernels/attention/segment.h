// What the ways of multiplying by a segment of the cache share.
//
// Each way is a class that is made from an AttendTask, and has:
//   kRows                        the most query rows that it takes at once
//   take_queries(rows)           turns the scaled queries into what it multiplies
//   take(base, span)             moves on to a segment; false if the table names a wrong block
//   score(first_row, rows, span) scores[rows][span] = queries x keys
//   mix(rows, span, partials)    partials[rows][size] = the scores, by now weights, x values
#pragma once

#include "kernels/latent.h"

namespace hexinfer {
namespace {

// A partial result is the weighted sum of values, then the largest score, then the sum of weights.
Index partial_size(const Attention& layer) { return padded(layer.size, kPanel) + kLanes; }

// Positions within a segment.
struct Span {
  Index first, end;
};

// The scratch space, as offsets in floats.
struct AttendWork {
  Index width, record;
  Index keys = 0;  // [kSegment / kPanel][width][kPanel]
  Index values;    // [width / kPanel][kSegment][kPanel]
  Index scores;    // [tile_rows][kSegment]
  Index partials;  // [tile_rows][record]
  Index queries;   // [rows][width]
  Index totals;    // [rows][record]
  Index staged;    // [kLanes][width], for latents
  Index end;

  AttendWork(const Attention& layer, Index rows, Index tile_rows)
      : width(padded(layer.size, kPanel)),
        record(partial_size(layer)),
        values(kSegment * width),
        scores(values + kSegment * width),
        partials(scores + tile_rows * kSegment),
        queries(partials + tile_rows * record),
        totals(queries + rows * width),
        staged(totals + rows * record),
        end(staged + kLanes * width) {}
};

struct AttendTask {
  const Attention& layer;
  const AttendTile& tile;
  const AttendWork& places;
  float* work;

  float* queries(Index row) const { return work + places.queries + row * places.width; }
  float* scores() const { return work + places.scores; }
};

// What a token at `position` sees of the segment that starts at `base`.
HEXINFER_INLINE Span visible(const Attention& layer, Index base, Index position, Index horizon) {
  return {most(0, position + 1 - layer.window - base), least(kSegment, horizon + 1 - base)};
}

// Calls `body(i, slot)` for each position. False if the table names a block that is not there.
template <typename Body>
HEXINFER_INLINE bool for_each_slot(const Attention& layer, const AttendTile& tile, Index base,
                                   Span span, Body body) {
  Index entry = (base + span.first) / layer.block_size,
        offset = (base + span.first) % layer.block_size;
  for (Index i = span.first; i < span.end; ++entry, offset = 0) {
    const Index block = tile.table[entry], end = least(span.end, i + layer.block_size - offset);
    if (block < 0 || block >= layer.blocks) return false;
    for (; i < end; ++offset, ++i) body(i, Slot{block, offset});
  }
  return true;
}

// Keys are read by whole panels. The spare lanes repeat a real key, and their scores are masked.
template <typename Key>
HEXINFER_INLINE void fill_panels(Key* keys, Span span) {
  for (Index i = span.first / kPanel * kPanel; i < span.first; ++i) keys[i] = keys[span.first];
  for (Index i = span.end; i < padded(span.end, kPanel); ++i) keys[i] = keys[span.first];
}

}  // namespace
}  // namespace hexinfer

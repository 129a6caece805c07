// Where a segment's keys and values lie in a cache of plain floats, and the fetching of them.
//
// Decoding is bound by memory, which must not idle. So the values are fetched while the keys are
// read, and the next segment's keys while the values are, each at the pace of the reading.
#pragma once

#include "kernels/attention/segment.h"

namespace hexinfer {
namespace {

template <typename T>
class SegmentHeads {
 public:
  const T *keys[kSegment], *values[kSegment];

  bool locate(const Attention& layer, const AttendTile& tile, Index base, Span span) {
    const auto find = [&](const Plane plane, Index start, Span some, const T** heads) {
      return for_each_slot(layer, tile, start, some, [&, head = tile.kv_head](Index i, Slot slot) {
        heads[i] = at<T>(plane, slot, head);
      });
    };
    size_ = layer.size, span_ = span;
    // Past the task's own segments too: its thread is likely to take the next task.
    next_ = {0, least(kSegment, tile.horizon + 1 - base - kSegment)};
    if (!find(layer.key.values, base, span, keys) ||
        !find(layer.value.values, base, span, values) ||
        !find(layer.key.values, base + kSegment, next_, next_keys_))
      return false;
    fill_panels(keys, span);
    for (Index i = span.first; i < least(span.end, span.first + kLanes); ++i) fetch(keys[i], size_);
    return true;
  }

  class Fetcher {
   public:
    Fetcher(const T* const* heads, Span span, Index size)
        : heads_(heads), span_(span), size_(size) {}

    // Fetches as much as the caller has read.
    HEXINFER_INLINE void advance(Index elements) {
      for (owed_ += elements; owed_ > 0 && span_.first < span_.end; owed_ -= size_) {
        fetch(heads_[span_.first++], size_);
      }
    }

   private:
    const T* const* heads_;
    Span span_;
    Index size_, owed_ = 0;
  };

  Fetcher beside_keys() const { return {values, span_, size_}; }
  Fetcher beside_values() const { return {next_keys_, next_, size_}; }

 private:
  static HEXINFER_INLINE void fetch(const T* head, Index size) {
    for (Index i = 0; i < size; i += 64 / Index{sizeof(T)}) __builtin_prefetch(head + i, 0, 2);
  }

  const T* next_keys_[kSegment];
  Span span_, next_;
  Index size_;
};

}  // namespace
}  // namespace hexinfer

// From a work-group to its sequence, and from a position to its place in the cache.
//
// A kernel cannot raise, so it leaves out a sequence or a block whose entries are out of range.
#pragma once

#include "kernels/formats.h"

namespace hexinfer::xpu {

struct Sequence {
  int index, start, count, length;

  int position(int query) const { return length - count + query; }
};

// One of the pieces that a sequence's queries are cut into.
struct Piece {
  Sequence sequence;
  int index;

  bool exists() const { return index >= 0; }
};

inline Sequence sequence_at(const AttendJob& job, int index) {
  if (index >= job.sequences) return {};
  const Sequence s = {index, job.starts[index], job.counts[index], job.lengths[index]};
  const bool fits = s.count > 0 && s.count <= s.length && s.length <= job.longest && s.start >= 0 &&
                    s.start <= job.tokens - s.count;
  return fits ? s : Sequence{};
}

// The `wanted`th of all the step's pieces, where `cut(count)` says how many a sequence has. The
// lanes scan 16 sequences at a time, so the host need not know the counts, and a graph can replay.
template <typename Cut>
Piece find_piece(sycl::sub_group lanes, const AttendJob& job, int wanted, Cut cut) {
  const int lane = int(lanes.get_local_linear_id());
  for (int first = 0; first < job.sequences; first += kLanes) {
    const int own = sycl::min(cut(sequence_at(job, first + lane).count), wanted + 1);
    const int through = sycl::inclusive_scan_over_group(lanes, own, sycl::plus<int>());
    const int passed = sycl::reduce_over_group(lanes, int(through <= wanted), sycl::plus<int>());
    if (passed < kLanes)
      return {sequence_at(job, first + passed),
              wanted - sycl::group_broadcast(lanes, through - own, passed)};
    wanted -= sycl::group_broadcast(lanes, through, kLanes - 1);
  }
  return {{}, -1};
}

inline int first_visible(const AttendJob& job, int position) {
  return sycl::max(0, position + 1 - job.window);
}

struct Slot {
  int block, token;

  bool exists() const { return block >= 0; }
  std::int64_t in(const Plane& plane, int head) const {
    return block * plane.block_stride + (token * plane.token_stride + head * plane.head_stride);
  }
};

// No slot for a position from `end` on: the table means nothing there.
inline Slot slot_of(const AttendJob& job, const Sequence& sequence, int position, int end) {
  if (position >= end) return {-1, 0};
  const int column = position / job.cache.block_size;
  const int block = job.tables[sequence.index * job.table_stride + column];
  return {block < job.cache.blocks ? block : -1, position - column * job.cache.block_size};
}

// N elements of a cached head from `element` on, or zeros if there is no slot.
template <int N>
Loaded<N> load_cached(const AttendJob& job, const Plane& plane, Slot slot, int head, int element) {
  const int left = slot.exists() ? job.heads.size - element : 0;
  return {plane, slot.in(plane, head) + element, left};
}

// Where a query head starts, in the queries or the output.
inline std::int64_t head_at(const AttendJob& job, const Activations& rows, int token, int head) {
  return token * rows.stride + head * job.heads.size;
}

}  // namespace hexinfer::xpu

// Attention for sequences with several queries: [tokens, heads * size] over the paged cache.
//
// A row is one query head of one token. A work-group takes 32 rows (16 above head size 128) that
// share a KV head, and walks the keys that they see in tiles of 16. Each tile is decoded into local
// memory once for all 8 sub-groups, so grouped queries cost no extra reads. Tiles beyond the causal
// edge or behind the window are never visited.
#pragma once

#include "kernels/softmax.h"

namespace hexinfer::xpu {

template <int kWidth>
class Prefill {
  using State = Softmax<kWidth, kWidth <= 128 ? 4 : 2>;
  static constexpr int kSubGroups = 8, kItems = kSubGroups * kLanes;
  static constexpr int kRows = kSubGroups * State::kRows;
  // Each lane reads a key of its own. The odd pitch puts those in different banks.
  static constexpr int kPitch = State::kQuads + 1;

 public:
  Prefill(const AttendJob& job, sycl::handler& handler)
      : job_(job), queries_(kRows * State::kQuads, handler), tile_(2 * kLanes * kPitch, handler) {}

  // Each sequence may end in a tile that is not full.
  sycl::nd_range<2> range() const {
    const std::size_t tiles = job_.tokens * job_.heads.group() / kRows + job_.sequences;
    return {{tiles, std::size_t(job_.heads.kv_count) * kItems}, {1, kItems}};
  }

  [[sycl::reqd_sub_group_size(kLanes)]] void operator()(sycl::nd_item<2> item) const {
    const sycl::sub_group lanes = item.get_sub_group();
    const int group = job_.heads.group(), kv_head = int(item.get_group(1));
    const Piece tile = find_piece(lanes, job_, int(item.get_group(0)), [=](int count) {
      return count > 1 ? pieces(count * group, kRows) : 0;
    });
    if (!tile.exists()) return;
    const Sequence& sequence = tile.sequence;
    const int first = tile.index * kRows, rows = sycl::min(kRows, sequence.count * group - first);
    const auto position = [&](int row) { return sequence.position((first + row) / group); };
    const auto start = [&](const Activations& in, int row) {
      const int token = sequence.start + (first + row) / group;
      return row < rows ? head_at(job_, in, token, kv_head * group + (first + row) % group) : -1;
    };
    stage_queries<kWidth>(item, job_, queries_, kRows,
                          [&](int row) { return start(job_.queries, row); });

    const int lane = int(lanes.get_local_linear_id());
    const int own = index_of(lanes) * State::kRows, end = position(rows - 1) + 1;
    State state;
    for (int base = first_visible(job_, position(0)); base < end; base += kLanes) {
      stage_tile(item, sequence, base, end);
      state.absorb(
          lanes, queries_, own, job_.heads.size, [&](int element) { return staged(lane, element); },
          [&](int row) {
            return unsigned(position(own + row) - base - lane) < unsigned(job_.window);
          },
          [&](int key, int element) { return staged(kLanes + key, element); });
      sycl::group_barrier(item.get_group());
    }

    HEXINFER_UNROLL
    for (int row = 0; row < State::kRows; ++row) {
      const float scale = job_.cache.values.scale / state.total[row];
      const std::int64_t at = start(job_.out, own + row);
      HEXINFER_UNROLL
      for (int quad = 0; quad < State::kSlice; ++quad) {
        const int element = State::element(lane, quad);
        store(job_.out, at + element, at < 0 ? 0 : job_.heads.size - element,
              state.sums[row][quad] * scale);
      }
    }
  }

 private:
  // Half of the sub-groups take the keys, and half the values. Each reads a whole head at once.
  void stage_tile(sycl::nd_item<2> item, const Sequence& sequence, int base, int end) const {
    constexpr int kEach = 2 * kLanes / kSubGroups;
    const sycl::sub_group lanes = item.get_sub_group();
    const int first = index_of(lanes) * kEach, head = int(item.get_group(1));
    const Plane plane = first < kLanes ? job_.cache.keys : job_.cache.values;
    HEXINFER_ROLLED
    for (int line = first; line < first + kEach; ++line) {
      const Slot slot = slot_of(job_, sequence, base + line % kLanes, end);
      HEXINFER_ROLLED
      for (int burst = 0; burst < State::kSlice; burst += State::kBurst) {
        const int element = State::element(int(lanes.get_local_linear_id()), burst);
        const auto quads = load_cached<State::kBurst * kQuad>(job_, plane, slot, head, element);
        HEXINFER_UNROLL
        for (int quad = 0; quad < State::kBurst; ++quad)
          tile_[line * kPitch + element / kQuad + quad] = quads(quad);
      }
    }
    sycl::group_barrier(item.get_group());
  }

  auto staged(int line, int element) const {
    return [=, this](int quad) { return tile_[line * kPitch + element / kQuad + quad]; };
  }

  AttendJob job_;
  LocalQuads queries_;
  LocalQuads tile_;  // 16 keys, then their values
};

}  // namespace hexinfer::xpu

// Attention for lone queries, split along the keys: [tokens, heads * size] over the paged cache.
//
// One query is too little work for a GPU, so its keys are cut into runs, and a sub-group takes one
// run for 4 heads of a group (2 above head size 64). Each key is used once, so it goes from the
// cache straight to registers; the queries are in local memory. A run leaves its unnormalised
// result in scratch, and `Merge` joins them.
#pragma once

#include "kernels/softmax.h"

namespace hexinfer::xpu {

constexpr int kRunsPerWorkGroup = 4, kMostRuns = 128;
// Below this many keys, a run costs more to merge than it saves.
constexpr int kShortestRun = 64;
// The hardware threads of an Xe core, twice over, so that uneven runs even out.
constexpr int kRunsPerProcessor = 128;

// The runs that each of so many queries may be cut into.
inline int runs_for(Heads heads, int queries, int processors) {
  const std::int64_t share =
      std::int64_t(processors) * kRunsPerProcessor / heads.kv_count / queries;
  return int(std::clamp<std::int64_t>(share / kRunsPerWorkGroup * kRunsPerWorkGroup,
                                      kRunsPerWorkGroup, kMostRuns));
}

// A run's record in scratch: its sums, then its top score and its total.
inline int record_floats(Heads heads) { return heads.size + 2; }

// What `Decode` and `Merge` must agree on.
class Split {
 public:
  explicit Split(const AttendJob& job)
      : job_(job),
        queries_(std::min(job.tokens, job.sequences)),
        runs_(runs_for(job.heads, queries_, job.processors)) {}

  // With no more tokens than sequences, there is no prefill launch, and these take every query.
  static bool takes_all(const AttendJob& job) { return job.tokens <= job.sequences; }

 protected:
  struct Query {
    Piece piece;
    int first, end, run_keys;

    int token() const { return piece.sequence.start + piece.index; }
  };

  Query find_query(sycl::nd_item<2> item) const {
    const Piece piece = find_piece(item.get_sub_group(), job_, int(item.get_group(0)),
                                   [&](int n) { return n == 1 || takes_all(job_) ? n : 0; });
    const int position = piece.sequence.position(piece.index);
    const int first = first_visible(job_, position), end = position + 1;
    return {piece, first, end,
            sycl::max(kShortestRun, pieces(end - first, runs_ * kLanes) * kLanes)};
  }

  float* record(sycl::nd_item<2> item, int head, int run) const {
    const std::int64_t row = std::int64_t(item.get_group(0)) * job_.heads.count + head;
    return job_.scratch + (row * runs_ + run) * record_floats(job_.heads);
  }

  AttendJob job_;
  int queries_, runs_;
};

template <int kWidth>
class Decode : public Split {
  // Its addresses differ by lane, which leaves fewer registers for rows than prefill has.
  using State = Softmax<kWidth, kWidth <= 64 ? 4 : 2>;
  static constexpr int kItems = kRunsPerWorkGroup * kLanes;

 public:
  Decode(const AttendJob& job, sycl::handler& handler)
      : Split(job), staged_(State::kRows * State::kQuads, handler) {}

  sycl::nd_range<2> range() const {
    const std::size_t items = std::size_t(job_.heads.kv_count) * bundles() * runs_ * kLanes;
    return {{std::size_t(queries_), items}, {1, kItems}};
  }

  [[sycl::reqd_sub_group_size(kLanes)]] void operator()(sycl::nd_item<2> item) const {
    const sycl::sub_group lanes = item.get_sub_group();
    const Query query = find_query(item);
    if (!query.piece.exists()) return;
    // Bundles that read the same keys are neighbours, so that they meet in the GPU's cache.
    const int id = int(item.get_group(1)) / bundles(), spread = runs_ / kRunsPerWorkGroup;
    const int run = id % spread * kRunsPerWorkGroup + index_of(lanes);
    const int kv_head = id / spread, member = int(item.get_group(1)) % bundles() * State::kRows;
    const int head = kv_head * job_.heads.group() + member, rows = job_.heads.group() - member;
    stage_queries<kWidth>(item, job_, staged_, State::kRows, [&](int row) {
      return row < rows ? head_at(job_, job_.queries, query.token(), head + row) : -1;
    });

    const int first = query.first + run * query.run_keys;
    const int end = sycl::min(first + query.run_keys, query.end);
    const int lane = int(lanes.get_local_linear_id());
    State state;
    for (int base = first; base < end; base += kLanes) {
      const Slot slot = slot_of(job_, query.piece.sequence, base + lane, end);
      state.absorb(
          lanes, staged_, 0, job_.heads.size,
          [&](int element) {
            return load_cached<kWide>(job_, job_.cache.keys, slot, kv_head, element);
          },
          [&](int) { return slot.exists(); },
          [&](int key, int element) {
            const Slot other = {sycl::group_broadcast(lanes, slot.block, key),
                                sycl::group_broadcast(lanes, slot.token, key)};
            return load_cached<State::kBurst * kQuad>(job_, job_.cache.values, other, kv_head,
                                                      element);
          });
    }

    HEXINFER_UNROLL
    for (int row = 0; row < State::kRows; ++row) {
      if (row < rows && first < end) keep(record(item, head + row, run), state, row, lane);
    }
  }

 private:
  // A group's heads go in bundles of as many as a sub-group holds.
  int bundles() const { return pieces(job_.heads.group(), State::kRows); }

  void keep(float* record, const State& state, int row, int lane) const {
    const int size = job_.heads.size;
    HEXINFER_UNROLL
    for (int i = 0; i < State::kSlice * kQuad; ++i) {
      const int element = State::element(lane, i / kQuad) + i % kQuad;
      if (element < size) record[element] = state.sums[row][i / kQuad][i % kQuad];
    }
    if (lane < 2) record[size + lane] = lane == 0 ? state.top[row] : state.total[row];
  }

  LocalQuads staged_;
};

// A sub-group for each head of each query. It adds the runs in order, so results repeat exactly.
class Merge : public Split {
 public:
  Merge(const AttendJob& job, sycl::handler&) : Split(job) {}

  sycl::nd_range<2> range() const {
    return {{std::size_t(queries_), std::size_t(job_.heads.count) * kLanes}, {1, kLanes}};
  }

  [[sycl::reqd_sub_group_size(kLanes)]] void operator()(sycl::nd_item<2> item) const {
    const Query query = find_query(item);
    if (!query.piece.exists()) return;
    const int head = int(item.get_group(1)), size = job_.heads.size;
    const int runs = pieces(query.end - query.first, query.run_keys);
    float top = -kInfinity;
    for (int run = 0; run < runs; ++run) top = sycl::fmax(top, record(item, head, run)[size]);

    const std::int64_t at = head_at(job_, job_.out, query.token(), head);
    for (int element = int(item.get_local_id(1)) * kQuad; element < size;
         element += kLanes * kQuad) {
      Quad sum(0);
      float total = 0;
      for (int run = 0; run < runs; ++run) {
        const float* kept = record(item, head, run);
        const float weight = sycl::exp2(kept[size] - top);
        total += weight * kept[size + 1];
        // Head sizes are even, so this reads at most the record's last two floats, and drops them.
        HEXINFER_UNROLL
        for (int i = 0; i < kQuad; ++i) sum[i] += weight * kept[element + i];
      }
      // The top key alone weighs 1, so the total is less only if every block was out of range.
      const float scale = job_.cache.values.scale / sycl::fmax(total, 1.f);
      store(job_.out, at + element, size - element, sum * scale);
    }
  }
};

}  // namespace hexinfer::xpu

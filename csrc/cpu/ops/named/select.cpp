// The indexer of sparse latent attention. A tile of one sequence's tokens is scored a span of
// positions at a time, and then each token picks its best. Tiles go in rounds, which bounds the
// scores that are held at once.
#include <limits>

#include "ops/checked_attention.h"
#include "ops/checked_batch.h"
#include "ops/named.h"

namespace hexinfer {
namespace {

constexpr Index kTileTokens = 8, kSpanSegments = 4;
constexpr Index kRoundScores = 1 << 22;

class Select final : public Op {
 public:
  Select(const Kernels& isa, const Arguments& given)
      : Op(isa),
        queries_("queries", given.tensor("queries")),
        weights_("weights", given.tensor("weights"), given.count("heads")),
        selected_("selected", given.tensor("selected")),
        layer_(latent_layer(weights_.columns, queries_.columns / weights_.columns, given.tensors,
                            given.number("key_scale").value_or(1))),
        batch_(given.tensors) {
    require(selected_.columns > 0, "The indexer must select at least one token.");
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    tokens_ = shape.tokens;
    queries_.must_hold(tokens_), weights_.must_hold(tokens_), selected_.must_hold(tokens_);
    spans_.clear(), picks_.clear(), rounds_.assign(1, {0, 0});
    held_ = 0;
    schedule.add(this, kClear, tokens_ > 0);
    schedule.need_private((kPanel + kLanes) * round_up(layer_.size, kLanes) * kFloat);
    for (Index number = 0; number < shape.sequences; ++number) {
      const CheckedBatch::Sequence sequence = batch_.sequence(number, shape, layer_.block_size);
      for (Index first = 0; first < sequence.count; first += kTileTokens)
        add_tile(sequence, first, schedule);
    }
    end_round(schedule);
  }

  void run(int stage, Index task, const Worker& worker) override {
    if (stage == kClear) {
      for (Index row = 0; row < tokens_; ++row) std::fill_n(selected_[row], selected_.columns, -1);
      return;
    }
    float* scores = reinterpret_cast<float*>(worker.shared);
    const Round& round = rounds_[std::size_t(stage / 2)];
    if (stage % 2) return pick(picks_[round.first_pick + std::size_t(task)], scores, worker);
    Span span = spans_[round.first_span + std::size_t(task)];
    span.tile.out = scores + span.scores_at;
    require(kernels.score_positions(layer_, span.tile, weights_[span.row], weights_.stride,
                                    worker.floats()),
            "block_tables names a block outside 0 to ", layer_.blocks - 1, ".");
  }

 private:
  // Round r scores in stage 2r, and picks in the next.
  static constexpr int kClear = -1;

  struct Span {
    AttendTile tile;
    Index row, scores_at;
  };

  struct Pick {
    Index row, seen, scores_at;
    const std::int32_t* table;
  };

  struct Round {
    std::size_t first_span, first_pick;
  };

  void add_tile(const CheckedBatch::Sequence& sequence, Index first, Schedule& schedule) {
    const Index tokens = std::min(kTileTokens, sequence.count - first),
                row = sequence.start + first;
    const Index end = sequence.length - sequence.count + first + tokens;
    // Where every position will be taken, none needs a score.
    const Index stride = end > selected_.columns ? round_up(end, kPanel) : 0;
    if (held_ + tokens * stride > kRoundScores) end_round(schedule);
    AttendTile tile = {};
    tile.queries = queries_[row], tile.query_stride = queries_.stride, tile.out_stride = stride;
    tile.table = sequence.table, tile.tokens = tokens, tile.horizon = end - 1;
    for (; tile.first_segment * kSegment < stride; tile.first_segment = tile.end_segment) {
      tile.end_segment = tile.first_segment + kSpanSegments;
      spans_.push_back({tile, row, held_});
    }
    for (Index i = 0; i < tokens; ++i, held_ += stride)
      picks_.push_back({row + i, end - tokens + 1 + i, held_, sequence.table});
    schedule.need_shared(held_ * kFloat);
    schedule.need_private(stride * kFloat);
  }

  void end_round(Schedule& schedule) {
    const int stage = 2 * (int(rounds_.size()) - 1);
    schedule.add(this, stage, Index(spans_.size() - rounds_.back().first_span));
    schedule.add(this, stage + 1, Index(picks_.size() - rounds_.back().first_pick));
    rounds_.push_back({spans_.size(), picks_.size()});
    held_ = 0;
  }

  void pick(const Pick& token, float* shared, const Worker& worker) const {
    const Index top_k = selected_.columns;
    std::int32_t* out = selected_[token.row];
    const auto take = [&](Index position) {
      const Index block = token.table[position / layer_.block_size];
      require(block >= 0 && block < layer_.blocks, "block_tables names a block outside 0 to ",
              layer_.blocks - 1, ".");
      *out++ = std::int32_t(block * layer_.block_size + position % layer_.block_size);
    };
    if (token.seen <= top_k) {
      for (Index position = 0; position < token.seen; ++position) take(position);
      return;
    }
    float *scores = shared + token.scores_at, *best = worker.floats();
    std::replace_if(
        scores, scores + token.seen, [](float score) { return std::isnan(score); },
        -std::numeric_limits<float>::infinity());
    std::copy_n(scores, token.seen, best);
    std::nth_element(best, best + top_k - 1, best + token.seen, std::greater{});
    const float lowest = best[top_k - 1];
    Index ties = std::count(best, best + top_k, lowest);
    for (Index position = 0; position < token.seen; ++position)
      if (scores[position] > lowest || (scores[position] == lowest && ties-- > 0)) take(position);
  }

  const Matrix<float> queries_, weights_;
  const Matrix<std::int32_t> selected_;
  const CheckedAttention layer_;
  const CheckedBatch batch_;

  // Of the current run.
  Index tokens_ = 0, held_ = 0;
  std::vector<Span> spans_;
  std::vector<Pick> picks_;
  std::vector<Round> rounds_;
};

[[maybe_unused]] const bool registered = register_op<Select>("select");

}  // namespace
}  // namespace hexinfer

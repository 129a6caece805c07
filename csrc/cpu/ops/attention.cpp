// The store and attend ops. A task attends for one KV head and a tile of one sequence's tokens.
#include "ops/checked_attention.h"
#include "ops/checked_batch.h"

namespace hexinfer {
namespace {

using Integers = Vector<std::int32_t>;

// Enough query rows to repay widening a segment, and few enough to stay in L2.
constexpr Index kQueryRows = 192;
// With fewer tasks than this for each thread, a decoding token's segments are shared out as well.
constexpr Index kTasksPerThread = 4;
constexpr Index kMostPartialBytes = 32 << 20;

class Store final : public Op {
 public:
  Store(const Kernels& isa, const AttentionLayer& layer, const NamedTensors& batch,
        const Tensor& qkv, const Tensor& rope, const std::optional<NormTensor>& query_norm,
        const std::optional<NormTensor>& key_norm)
      : Op(isa),
        layer_(layer),
        qkv_("qkv", qkv, (layer.heads + 2 * layer.kv_heads) * layer.size),
        rope_("rope", rope, layer.size),
        positions_("positions", named(batch, "positions")),
        slots_("slots", named(batch, "slots")),
        query_norm_("query_norm's weight", query_norm, layer.size),
        key_norm_("key_norm's weight", key_norm, layer.size) {
    require(!layer_.latent_size, "A latent cache has no keys and values to store.");
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    tokens_ = shape.tokens;
    qkv_.must_hold(tokens_);
    positions_.must_hold(tokens_);
    slots_.must_hold(tokens_);
    task_rows_ = schedule.rows_per_task(tokens_);
    if (tokens_ > 0) schedule.add(this, 0, ceil_div(tokens_, task_rows_));
  }

  void run(int, Index task, const Worker&) override {
    for (Index row = task * task_rows_; row < std::min(tokens_, (task + 1) * task_rows_); ++row) {
      const Index slot = slots_.index(row, layer_.blocks * layer_.block_size, -1);
      kernels.store(layer_, {qkv_[row], rope_[positions_.index(row, rope_.rows)], slot, query_norm_,
                             key_norm_});
    }
  }

 private:
  const CheckedAttention layer_;
  const Matrix<float> qkv_, rope_;
  const Integers positions_, slots_;
  const CheckedNorm query_norm_, key_norm_;
  Index tokens_ = 0, task_rows_ = 0;
};

class Attend final : public Op {
 public:
  Attend(const Kernels& isa, const AttentionLayer& layer, const NamedTensors& batch,
         const Tensor& queries, const Tensor& out)
      : Op(isa),
        layer_(layer),
        queries_("queries", queries, layer.heads * layer.size),
        out_("out", out, queries_.columns),
        group_(layer.heads / layer.kv_heads) {
    require_apart(queries_, out_);
    if (layer_.latent_size && batch.contains("selected"))
      selected_.emplace("selected", named(batch, "selected"));
    else
      batch_.emplace(batch);
    if (batch.contains("horizons")) horizons_.emplace("horizons", named(batch, "horizons"));
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    queries_.must_hold(shape.tokens);
    out_.must_hold(shape.tokens);
    if (horizons_) horizons_->must_hold(shape.tokens);
    const Index tile_tokens = ceil_div(kQueryRows, group_);
    tasks_.clear();
    merges_.clear();
    if (selected_) add_selections(shape.tokens);
    for (Index sequence = 0; batch_ && sequence < shape.sequences; ++sequence)
      add_tiles(batch_->sequence(sequence, shape, layer_.block_size), tile_tokens);
    if (schedule.threads > 1 && Index(tasks_.size()) < kTasksPerThread * schedule.threads)
      split_segments(schedule);
    schedule.need_private(kernels.attend_work(layer_, tile_tokens) * kFloat);
    schedule.add(this, kAttend, Index(tasks_.size()));
    schedule.add(this, kMerge, Index(merges_.size()));
  }

  void run(int stage, Index number, const Worker& worker) override {
    Task task = (stage == kAttend ? tasks_ : merges_)[std::size_t(number)];
    if (selected_ && !end_at_the_last_slot(task.tile)) return;
    if (task.partials_at)
      task.tile.partials = reinterpret_cast<float*>(worker.shared + *task.partials_at);
    if (stage == kMerge) return kernels.merge(layer_, task.tile, worker.floats());
    require(kernels.attend(layer_, task.tile, worker.floats()),
            "block_tables names a block outside 0 to ", layer_.blocks - 1, ".");
  }

 private:
  enum Stage { kAttend, kMerge };

  struct Task {
    AttendTile tile;
    std::optional<Index> partials_at;  // in the shared scratch space
  };

  // The indexer has not run yet, so each token is planned with a whole row of slots.
  void add_selections(Index tokens) {
    selected_->must_hold(tokens);
    for (Index row = 0; row < tokens; ++row) {
      AttendTile tile = {};
      tile.queries = queries_[row], tile.out = out_[row], tile.table = (*selected_)[row];
      tile.tokens = 1, tile.end_segment = ceil_div(selected_->columns, kSegment);
      tile.selected = true;
      tasks_.push_back({tile, std::nullopt});
    }
  }

  // Returns whether the tile still has any.
  bool end_at_the_last_slot(AttendTile& tile) const {
    const Index seen = std::find(tile.table, tile.table + selected_->columns, -1) - tile.table;
    tile.first_position = tile.horizon = seen - 1;
    tile.end_segment = std::min(tile.end_segment, ceil_div(seen, kSegment));
    return tile.first_segment < tile.end_segment;
  }

  void add_tiles(const CheckedBatch::Sequence& sequence, Index tile_tokens) {
    const auto [start, count, length, table] = sequence;
    for (Index head = 0; head < layer_.kv_heads; ++head) {
      // Later tokens see more, so they go first and the small tasks fill the gaps at the end.
      for (Index first = round_up(count, tile_tokens) - tile_tokens; first >= 0;
           first -= tile_tokens) {
        const Index position = length - count + first, size = std::min(tile_tokens, count - first);
        Index horizon = position + size - 1;
        for (Index i = 0; horizons_ && i < size; ++i)
          horizon = std::max(horizon, horizons_->index(start + first + i, length, position + i));
        const AttendTile tile = {
            .queries = queries_[start + first],
            .out = out_[start + first],
            .query_stride = queries_.stride,
            .out_stride = out_.stride,
            .table = table,
            .horizons = horizons_ ? &(*horizons_)[start + first] : nullptr,
            .kv_head = head,
            .first_position = position,
            .tokens = size,
            .horizon = horizon,
            .first_segment = std::max(Index{0}, position + 1 - layer_.window) / kSegment,
            .end_segment = horizon / kSegment + 1,
            .partials = nullptr,
            .selected = false,
        };
        tasks_.push_back({tile, std::nullopt});
      }
    }
  }

  void split_segments(Schedule& schedule) {
    const Index segment_bytes = group_ * kernels.partial_size(layer_) * kFloat;
    Index bytes = 0;
    whole_.swap(tasks_);
    tasks_.clear();
    for (const Task& task : whole_) {
      const Index segments = task.tile.end_segment - task.tile.first_segment;
      if (task.tile.tokens > 1 || segments == 1 ||
          bytes + segments * segment_bytes > kMostPartialBytes) {
        tasks_.push_back(task);
        continue;
      }
      merges_.push_back({task.tile, bytes});
      const Index step = ceil_div(segments, 2 * kTasksPerThread * schedule.threads);
      for (Index first = 0; first < segments; first += step) {
        AttendTile piece = task.tile;
        piece.first_segment += first;
        piece.end_segment = std::min(piece.end_segment, piece.first_segment + step);
        tasks_.push_back({piece, bytes + first * segment_bytes});
      }
      bytes += segments * segment_bytes;
    }
    schedule.need_shared(bytes);
  }

  const CheckedAttention layer_;
  const Matrix<float> queries_, out_;
  std::optional<CheckedBatch> batch_;
  std::optional<Matrix<std::int32_t>> selected_;
  std::optional<Integers> horizons_;
  const Index group_;
  std::vector<Task> tasks_, merges_, whole_;
};

}  // namespace

std::shared_ptr<Op> bind_store(const Kernels& isa, const AttentionLayer& layer,
                               const NamedTensors& batch, const Tensor& qkv, const Tensor& rope,
                               const std::optional<NormTensor>& query_norm,
                               const std::optional<NormTensor>& key_norm) {
  return std::make_shared<Store>(isa, layer, batch, qkv, rope, query_norm, key_norm);
}

std::shared_ptr<Op> bind_attend(const Kernels& isa, const AttentionLayer& layer,
                                const NamedTensors& batch, const Tensor& queries,
                                const Tensor& out) {
  return std::make_shared<Attend>(isa, layer, batch, queries, out);
}

}  // namespace hexinfer

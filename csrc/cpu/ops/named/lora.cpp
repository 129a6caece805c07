// base += B A norm(x), with each row's own slot of A and B, and then a gate if there is one.
//
// Neighbouring rows of one slot form a block. In the first phase a task takes a block through a
// few ranks of one layer's A, and in the second through a run of B's panels.
#include "kernels/lora/abi.h"
#include "ops/named.h"

namespace hexinfer {
namespace {

constexpr Index kBlockRows = 24;

// [slots][layers or panels][rank][width], with no gaps.
Tensor checked_slots(const char* name, const Tensor& tensor, std::initializer_list<Index> sizes,
                     std::initializer_list<Type> types) {
  tensor.expect(name, sizes, types);
  Index stride = 1;
  for (std::size_t i = tensor.shape.size(); i-- > 0; stride *= tensor.shape[i])
    require(tensor.shape[i] == 1 || (tensor.shape[i] > 1 && tensor.strides[i] == stride), name,
            " must be dense, and not empty.");
  return tensor;
}

class Lora final : public Op {
 public:
  Lora(const Kernels& isa, const Arguments& given)
      : Op(isa),
        x_("x", given.tensor("x")),
        base_("base", given.tensor("base")),
        norm_("The norm's weight", norm_of(given), x_.columns),
        slots_("slots", given.tensor("slots")),
        ranks_("ranks", given.tensor("ranks")),
        a_(checked_slots("a", given.tensor("a"),
                         {ranks_.rows, ranks_.columns, kAnySize, x_.columns},
                         {Type::f32, Type::f16, Type::bf16})),
        capacity_(a_.shape[2]),
        activation_(given.number("gelu").value_or(0) != 0 ? Activation::gelu_tanh
                                                          : Activation::silu) {
    const Vector<std::int32_t> outputs("outputs", given.tensor("outputs"), ranks_.columns);
    Index columns = 0;
    for (Index i = 0; i < outputs.size; ++i) {
      layers_.push_back({outputs.index(i, base_.columns + 1, 1), columns, panels_});
      columns += layers_.back().outputs;
      panels_ += ceil_div(layers_.back().outputs, kPanel);
    }
    require(columns == base_.columns, "base must have the layers' ", columns, " columns.");
    b_ =
        checked_slots("b", given.tensor("b"), {ranks_.rows, panels_, capacity_, kPanel}, {a_.type});
    require_apart(x_, base_);
    if (!given.tensors.contains("gated")) return;
    require(layers() == 2 && layers_[0].outputs == layers_[1].outputs,
            "A gated op needs two layers of one shape.");
    gated_.emplace("out", given.tensor("gated"), layers_[0].outputs);
    require_apart(base_, *gated_);
    require_apart(x_, *gated_);
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    const Index rows = shape.tokens;
    x_.must_hold(rows);
    base_.must_hold(rows);
    slots_.must_hold(rows);
    if (gated_) gated_->must_hold(rows);
    find_blocks(rows);
    if (blocks_.empty()) return;

    const Index blocks = Index(blocks_.size()), panels = gated_ ? panels_ / 2 : panels_;
    rank_groups_ = ceil_div(*std::max_element(used_.begin(), used_.end()), kShrinkRanks);
    task_panels_ = ceil_div(panels, ceil_div(2 * schedule.threads, blocks));
    runs_ = ceil_div(panels, task_panels_);
    schedule.need_shared(rows * shrunk_stride() * kFloat);
    schedule.need_private(kCacheLine + std::min(rows, kBlockRows) * x_.columns * kFloat);
    schedule.add(this, kShrink, blocks * layers() * rank_groups_);
    schedule.add(this, kExpand, blocks * runs_);
  }

  void run(int stage, Index task, const Worker& worker) override {
    // The weights before have pushed these out of the cache. Their misses now overlap.
    __builtin_prefetch(used_.data());
    __builtin_prefetch(blocks_.data());
    __builtin_prefetch(layers_.data());
    stage == kShrink ? shrink(task, worker) : expand(task, worker);
  }

 private:
  enum Stage { kShrink, kExpand };

  struct Part {
    Index outputs, first_column, first_panel;
  };

  struct Block {
    Index first_row, rows, slot;
  };

  static std::optional<NormTensor> norm_of(const Arguments& given) {
    if (!given.tensors.contains("norm")) return std::nullopt;
    return NormTensor{given.tensor("norm"), given.number("eps").value_or(0)};
  }

  Index layers() const { return Index(layers_.size()); }
  Index shrunk_stride() const { return layers() * capacity_; }
  Index panel_stride() const { return capacity_ * kPanel * size_of(b_.type); }
  Index rank_of(Index block, Index layer) const {
    return used_[std::size_t(block * layers() + layer)];
  }

  float* shrunk(const Worker& worker, const Block& block, Index layer) const {
    return reinterpret_cast<float*>(worker.shared) + block.first_row * shrunk_stride() +
           layer * capacity_;
  }

  // A block with nothing to add and nothing to gate is left out.
  void find_blocks(Index rows) {
    blocks_.clear();
    used_.clear();
    for (Index first = 0, end = 0; first < rows; first = end) {
      const Index slot = slots_.index(first, ranks_.rows, -1);
      for (++end; end < std::min(rows, first + kBlockRows) && slots_[end] == slot;) ++end;
      bool adds = false;
      for (Index layer = 0; layer < layers(); ++layer) {
        const Index rank = slot < 0 ? 0 : ranks_[slot][layer];
        require(rank >= 0 && rank <= capacity_, "A rank is ", rank, ", outside 0 to ", capacity_,
                ".");
        used_.push_back(rank);
        adds |= rank > 0;
      }
      if (adds || gated_) blocks_.push_back({first, end - first, slot});
      used_.resize(blocks_.size() * layers_.size());
    }
  }

  void shrink(Index task, const Worker& worker) const {
    const Index number = task / rank_groups_ / layers(), layer = task / rank_groups_ % layers();
    const Index first_rank = task % rank_groups_ * kShrinkRanks;
    // A thread's tasks are mostly of one block, so it notes which one it has normed.
    Index& normed = *reinterpret_cast<Index*>(worker.own);
    if (worker.first_task) normed = -1;
    const Index ranks = std::min(kShrinkRanks, rank_of(number, layer) - first_rank);
    if (ranks <= 0) return;

    const Block& block = blocks_[std::size_t(number)];
    float* own = reinterpret_cast<float*>(worker.own + kCacheLine);
    for (Index row = 0; norm_.weight && normed != number && row < block.rows; ++row)
      kernels.rms_norm(x_[block.first_row + row], x_.columns, norm_, nullptr, nullptr,
                       own + row * x_.columns);
    normed = number;
    const auto a_at = [&](Index of, Index rank) {
      const Index row = (block.slot * layers() + of) * capacity_ + rank;
      return a_.data + row * x_.columns * size_of(a_.type);
    };
    const std::byte* next = b_.data + block.slot * panels_ * panel_stride();
    if (first_rank + ranks < rank_of(number, layer))
      next = a_at(layer, first_rank + ranks);
    else if (layer + 1 < layers())
      next = a_at(layer + 1, 0);
    kernels.lora->shrink({
        .x = norm_.weight ? own : x_[block.first_row],
        .a = a_at(layer, first_rank),
        .next = next,
        .type = a_.type,
        .out = shrunk(worker, block, layer) + first_rank,
        .rows = block.rows,
        .ranks = ranks,
        .inputs = x_.columns,
        .x_stride = norm_.weight ? x_.columns : x_.stride,
        .out_stride = shrunk_stride(),
    });
  }

  void expand(Index task, const Worker& worker) const {
    const Index number = task / runs_, first = task % runs_ * task_panels_;
    const Block& block = blocks_[std::size_t(number)];
    const auto adapted = [&](Index layer) -> AdaptedLayer {
      const Part& part = layers_[std::size_t(layer)];
      const Index panel = std::max(block.slot, Index{0}) * panels_ + part.first_panel;
      return {base_[block.first_row] + part.first_column, shrunk(worker, block, layer),
              b_.data + panel * panel_stride(), rank_of(number, layer)};
    };
    for (Index layer = 0; layer < (gated_ ? 1 : layers()); ++layer) {
      const Part& part = layers_[std::size_t(layer)];
      const Index from = std::max(first - part.first_panel, Index{0});
      const Index to =
          std::min(first + task_panels_ - part.first_panel, ceil_div(part.outputs, kPanel));
      if (from >= to || !(gated_ || rank_of(number, layer))) continue;
      const Matrix<float>& out = gated_ ? *gated_ : base_;
      const ExpandArgs args = {
          .main = adapted(layer),
          .up = gated_ ? adapted(1) : AdaptedLayer{},
          .gated = bool(gated_),
          .activation = activation_,
          .type = b_.type,
          .out = out[block.first_row] + part.first_column,
          .rows = block.rows,
          .outputs = part.outputs,
          .base_stride = base_.stride,
          .shrunk_stride = shrunk_stride(),
          .out_stride = out.stride,
          .panel_stride = panel_stride(),
      };
      kernels.lora->expand(args, from, to);
    }
  }

  const Matrix<float> x_, base_;
  const CheckedNorm norm_;
  const Vector<std::int32_t> slots_;
  const Matrix<std::int32_t> ranks_;
  const Tensor a_;
  const Index capacity_;
  const Activation activation_;
  Tensor b_;
  std::optional<Matrix<float>> gated_;
  std::vector<Part> layers_;
  Index panels_ = 0;

  // Of the current run.
  std::vector<Block> blocks_;
  std::vector<Index> used_;  // each block's rank in each layer
  Index rank_groups_ = 0, task_panels_ = 0, runs_ = 0;
};

[[maybe_unused]] const bool registered = register_op<Lora>("lora");

}  // namespace
}  // namespace hexinfer

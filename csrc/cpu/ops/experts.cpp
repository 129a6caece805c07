// A routed mixture of experts. A *pair* is one token's j-th choice. The pairs are sorted by expert,
// so each chosen expert is one matmul over its own rows, and the threads share the panels of all of
// them, even for one token. A token's results are added in the order of its choices.
// A squared ReLU is applied as the inner row is prepared, and so is a clamped gate, from gate and
// up side by side.
#include "ops/experts.h"

#include <numeric>

#include "kernels/encoder/abi.h"
#include "ops/matmul.h"

namespace hexinfer {
namespace {

// One of the two matmuls, for every expert.
class ExpertMatmuls {
 public:
  void add(Matmul matmul, Index inputs, Index outputs) {
    require(matmul.inputs() == inputs && matmul.outputs() == outputs && !matmul.uses_library(),
            "A layer's experts must have one shape, and the kernels' own panels.");
    row_bytes_ = std::max(row_bytes_, matmul.scratch_bytes(1));
    matmuls_.push_back(std::move(matmul));
    rows_.emplace_back();
  }

  Index panels() const { return matmuls_[0].panels(); }
  // However the pairs are routed.
  Index most_scratch_bytes(Index pairs) const { return pairs * row_bytes_; }
  Index work_bytes(Index tokens) const { return matmuls_[0].work_bytes(tokens); }

  // Expert e has the sorted rows from starts[e] to starts[e + 1].
  void lay_out(std::span<const Index> starts, std::byte* scratch) {
    blocks_.clear();
    for (std::size_t expert = 0; expert < matmuls_.size(); ++expert) {
      const Index rows = starts[expert + 1] - starts[expert];
      if (rows == 0) continue;
      rows_[expert] = {scratch, rows};
      scratch += matmuls_[expert].scratch_bytes(rows);
      const Index step = matmuls_[expert].block_rows(rows);
      for (Index first = 0; first < rows; first += step)
        blocks_.push_back({expert, starts[expert], first, std::min(rows, first + step)});
    }
  }

  void prepare(const float* x, const Norm& norm, std::size_t expert, Index row, float* work) const {
    matmuls_[expert].prepare(x, norm, rows_[expert], row, work);
  }

  // The tasks were counted before the routing was known, so each takes an equal run of the panels.
  void multiply(Index task, Index tasks, float* out, float* work) const {
    const Index count = Index(blocks_.size()) * panels(), stride = matmuls_[0].outputs();
    for (Index each = task * count / tasks; each < (task + 1) * count / tasks; ++each) {
      const Block& block = blocks_[std::size_t(each / panels())];
      matmuls_[block.expert].multiply(rows_[block.expert], each % panels(), block.first, block.end,
                                      {out + block.start * stride, stride}, work);
    }
  }

 private:
  struct Block {
    std::size_t expert;
    Index start;       // the expert's, among the sorted rows
    Index first, end;  // among its own
  };

  std::vector<Matmul> matmuls_;
  Index row_bytes_ = 0;

  // Of the current run.
  std::vector<Matmul::Rows> rows_;
  std::vector<Block> blocks_;
};

class Experts final : public Op {
 public:
  Experts(const Kernels& isa, const RoutingRule& rule, Activation activation,
          std::optional<ClampedGate> clamp, std::vector<ExpertLayers> experts, Index first,
          const ExpertsTensors& tensors)
      : Op(isa),
        router_(isa, rule, tensors.bias, tensors.scales),
        clamp_(clamp),
        x_("x", tensors.x),
        logits_("logits", tensors.logits, rule.count),
        out_("out", tensors.out, x_.columns),
        norm_("The norm's weight", tensors.norm, x_.columns),
        first_(first),
        held_(Index(experts.size())),
        starts_(experts.size() + 1) {
    require(held_ > 0 && first >= 0 && first <= rule.count - held_, "The router has ", rule.count,
            " experts, and ", held_, " were given, from number ", first, " on.");
    inner_ = experts[0].down.inputs;
    gated_ = clamp || experts[0].wide.size() > 1;
    inner_stride_ = clamp ? 2 * inner_ : inner_;
    std::optional<Activation> fused;
    if (gated_ && !clamp) fused = activation;
    for (ExpertLayers& each : experts) {
      require(each.wide.size() == 1u + gated_ && each.wide[0].outputs == inner_,
              "A layer's experts must have one shape.");
      gate_up_.add(Matmul(isa, each.wide, fused), x_.columns, inner_stride_);
      down_.add(Matmul(isa, {each.down}, std::nullopt), inner_, x_.columns);
    }
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    tokens_ = shape.tokens;
    for (const Matrix<float>* each : {&x_, &logits_, &out_}) each->must_hold(tokens_);
    if (tokens_ == 0) return;
    pairs_ = tokens_ * router_.rule.chosen;
    choices_.resize(std::size_t(pairs_));
    rows_.resize(std::size_t(pairs_));

    // The results take the place of the prepared tokens.
    const auto floats = [&](Index width) { return round_up(pairs_ * width * kFloat, kCacheLine); };
    inner_at_ = std::max(gate_up_.most_scratch_bytes(pairs_), floats(x_.columns));
    down_at_ = inner_at_ + floats(inner_stride_);
    schedule.need_shared(down_at_ + down_.most_scratch_bytes(pairs_));
    schedule.need_private(
        std::max({router_.work_bytes(), gate_up_.work_bytes(tokens_), down_.work_bytes(tokens_)}));

    task_tokens_ = schedule.rows_per_task(tokens_), task_pairs_ = schedule.rows_per_task(pairs_);
    active_ = std::min(pairs_, held_);
    schedule.add(this, kRoute, ceil_div(tokens_, task_tokens_));
    schedule.add(this, kSort, 1);
    schedule.add(this, kPrepareTokens, ceil_div(pairs_, task_pairs_));
    schedule.add(this, kGateUp, active_ * gate_up_.panels());
    schedule.add(this, kPrepareInner, ceil_div(pairs_, task_pairs_));
    schedule.add(this, kDown, active_ * down_.panels());
    schedule.add(this, kCombine, ceil_div(tokens_, task_tokens_));
  }

  void run(int stage, Index task, const Worker& worker) override {
    float *results = reinterpret_cast<float*>(worker.shared), *work = worker.floats();
    float* inner = reinterpret_cast<float*>(worker.shared + inner_at_);
    const Index chosen = router_.rule.chosen;
    const auto for_each = [task](Index count, Index step, auto act) {
      for (Index i = task * step; i < std::min(count, (task + 1) * step); ++i) act(i);
    };
    switch (stage) {
      case kRoute:
        return for_each(tokens_, task_tokens_, [&](Index token) {
          router_.route(logits_[token], work, choices_.data() + token * chosen);
        });
      case kSort:
        return sort(worker.shared);
      case kPrepareTokens:
        return for_each(pairs_, task_pairs_, [&](Index pair) {
          if (!is_held(pair)) return;
          gate_up_.prepare(x_[pair / chosen], norm_, expert_of(pair), own_row(pair), work);
        });
      case kGateUp:
        return gate_up_.multiply(task, active_ * gate_up_.panels(), inner, work);
      case kPrepareInner:
        return for_each(pairs_, task_pairs_, [&](Index pair) {
          if (!is_held(pair)) return;
          float* row = inner + sorted_row(pair) * inner_stride_;
          if (clamp_) kernels.clamped_gate(row, row + inner_, inner_, *clamp_, row);
          if (!gated_) kernels.encoder->activate(row, inner_, RowActivation::relu2, row);
          down_.prepare(row, {}, expert_of(pair), own_row(pair), work);
        });
      case kDown:
        return down_.multiply(task, active_ * down_.panels(), results, work);
      default:
        return for_each(tokens_, task_tokens_, [&](Index token) {
          for (Index pair = token * chosen; pair < (token + 1) * chosen; ++pair)
            if (is_held(pair))
              kernels.scale(results + sorted_row(pair) * out_.columns, out_.columns,
                            choices_[std::size_t(pair)].share, 0, out_[token], out_[token]);
        });
    }
  }

 private:
  enum Stage { kRoute, kSort, kPrepareTokens, kGateUp, kPrepareInner, kDown, kCombine };

  std::size_t expert_of(Index pair) const {
    return std::size_t(choices_[std::size_t(pair)].expert - first_);
  }
  bool is_held(Index pair) const { return expert_of(pair) < std::size_t(held_); }
  Index own_row(Index pair) const { return rows_[std::size_t(pair)]; }
  Index sorted_row(Index pair) const { return starts_[expert_of(pair)] + own_row(pair); }

  void sort(std::byte* scratch) {
    std::ranges::fill(starts_, 0);
    for (Index pair = 0; pair < pairs_; ++pair)
      if (is_held(pair)) rows_[std::size_t(pair)] = starts_[expert_of(pair) + 1]++;
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    gate_up_.lay_out(starts_, scratch);
    down_.lay_out(starts_, scratch + down_at_);
  }

  const Router router_;
  const std::optional<ClampedGate> clamp_;
  const Matrix<float> x_, logits_, out_;
  const CheckedNorm norm_;
  const Index first_, held_;
  Index inner_ = 0, inner_stride_ = 0;
  bool gated_ = true;
  ExpertMatmuls gate_up_, down_;

  // Of the current run.
  Index tokens_ = 0, pairs_ = 0, task_tokens_ = 0, task_pairs_ = 0, active_ = 0;
  Index inner_at_ = 0, down_at_ = 0;  // in the scratch space
  std::vector<Choice> choices_;
  std::vector<Index> rows_, starts_;
};

}  // namespace

std::shared_ptr<Op> bind_experts(const Kernels& isa, const RoutingRule& rule, Activation activation,
                                 std::optional<ClampedGate> clamp,
                                 std::vector<ExpertLayers> experts, Index first,
                                 const ExpertsTensors& tensors) {
  return std::make_shared<Experts>(isa, rule, activation, clamp, std::move(experts), first,
                                   tensors);
}

}  // namespace hexinfer

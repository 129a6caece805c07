// The gated delta rule, given `beta`, or Mamba-2's scan, given `skip`. A task takes one head
// through all of one sequence's rows.
#include "kernels/recurrent/abi.h"
#include "ops/checked_states.h"

namespace hexinfer {
namespace {

class Scan final : public Op {
 public:
  Scan(const Kernels& isa, const Arguments& given)
      : Op(isa),
        heads_(given.count("heads")),
        key_heads_(given.count("key_heads")),
        key_size_(given.count("key_size")),
        value_size_(given.count("value_size")),
        tiled_(given.number("tiled").value_or(0) != 0),
        least_step_(given.number("least_step").value_or(0)),
        most_step_(given.number("most_step").value_or(__builtin_inff())),
        states_(given, heads_, key_size_ * value_size_),
        out_("out", given.tensor("out"), heads_ * value_size_),
        q_(checked_input(given, "q", key_heads_ * key_size_, out_)),
        k_(checked_input(given, "k", q_.columns, out_)),
        v_(checked_input(given, "v", out_.columns, out_)),
        dt_(checked_input(given, "dt", heads_, out_)),
        rate_("rate", given.tensor("rate"), heads_),
        bias_("bias", given.tensor("bias"), heads_) {
    require(heads_ % key_heads_ == 0, "The key heads must divide the heads.");
    if (given.tensors.contains("beta")) {
      beta_ = checked_input(given, "beta", heads_, out_);
    } else {
      skip_.emplace("skip", given.tensor("skip"), heads_);
    }
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    shape_ = shape;
    states_.must_hold(shape);
    for (const Matrix<float>* each : {&q_, &k_, &v_, &dt_, &out_}) each->must_hold(shape.tokens);
    if (beta_) beta_->must_hold(shape.tokens);
    schedule.need_private(kernels.recurrent->scan_work(key_size_, value_size_) * kFloat);
    schedule.add(this, 0, shape.sequences * heads_);
  }

  void run(int, Index task, const Worker& worker) override {
    const Index sequence = task / heads_, head = task % heads_;
    const auto [start, end] = states_.rows(sequence, shape_);
    if (start == end) return;
    const Index key_head = tiled_ ? head % key_heads_ : head / (heads_ / key_heads_);
    ScanBlock block = {};
    block.key_size = key_size_, block.value_size = value_size_;
    block.rate = rate_[head], block.bias = bias_[head], block.skip = skip_ ? (*skip_)[head] : 0;
    block.least_step = least_step_, block.most_step = most_step_;
    block.source = states_.source(sequence, head);
    if (head + 1 < heads_) block.ahead = states_.source(sequence, head + 1);
    for (Index first = start; first < end; first += kScanTokens) {
      const auto rows = [first](const Matrix<float>& matrix, Index column) {
        return HeadRows{matrix[first] + column, matrix.stride};
      };
      block.count = std::min(kScanTokens, end - first);
      block.q = rows(q_, key_head * key_size_), block.k = rows(k_, key_head * key_size_);
      block.v = rows(v_, head * value_size_), block.out = rows(out_, head * value_size_);
      block.dt = rows(dt_, head);
      if (beta_) block.beta = rows(*beta_, head);
      for (Index i = 0; i < block.count; ++i) block.targets[i] = states_.target(first + i, head);
      kernels.recurrent->scan(block, worker.floats());
      block.source = block.targets[block.count - 1];
      block.resumes = true, block.ahead = nullptr;
    }
  }

 private:
  const Index heads_, key_heads_, key_size_, value_size_;
  const bool tiled_;
  const float least_step_, most_step_;
  const CheckedStates states_;
  const Matrix<float> out_, q_, k_, v_, dt_;
  const Vector<float> rate_, bias_;
  std::optional<Matrix<float>> beta_;
  std::optional<Vector<float>> skip_;
  StepShape shape_ = {};
};

[[maybe_unused]] const bool registered =
    register_op<Scan>("delta_rule") && register_op<Scan>("mamba_scan");

}  // namespace
}  // namespace hexinfer

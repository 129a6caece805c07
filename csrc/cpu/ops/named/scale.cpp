// out = softcap(x * factor) + residual. A task takes a span of some rows, so that all threads share
// even one row of logits.
#include "ops/named.h"

namespace hexinfer {
namespace {

constexpr Index kSpan = 16 << 10;

class Scale final : public Op {
 public:
  Scale(const Kernels& isa, const Arguments& given)
      : Op(isa),
        out_("out", given.tensor("out")),
        x_(checked_operand("x", given.tensor("x"), out_)),
        residual_(given.operand("residual", out_)),
        factor_(given.number("factor").value_or(1)),
        softcap_(checked_softcap(given.number("softcap"))),
        logits_(given.number("logits").value_or(0) != 0),
        spans_(ceil_div(out_.columns, kSpan)) {
    if (!given.tensors.contains("factors")) return;
    factors_.emplace("factors", given.tensor("factors"));
    positions_.emplace("positions", given.tensor("positions"));
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    rows_ = logits_ ? shape.samples : shape.tokens;
    x_.must_hold(rows_);
    out_.must_hold(rows_);
    if (residual_) residual_->must_hold(rows_);
    if (positions_) positions_->must_hold(rows_);
    task_rows_ = schedule.rows_per_task(rows_);
    if (rows_ > 0) schedule.add(this, 0, ceil_div(rows_, task_rows_) * spans_);
  }

  void run(int, Index task, const Worker&) override {
    const Index first_row = task / spans_ * task_rows_, first = task % spans_ * kSpan;
    for (Index row = first_row; row < std::min(rows_, first_row + task_rows_); ++row) {
      const float own = factors_ ? (*factors_)[positions_->index(row, factors_->size)] : 1;
      kernels.scale(x_[row] + first, std::min(kSpan, out_.columns - first), factor_ * own, softcap_,
                    residual_ ? (*residual_)[row] + first : nullptr, out_[row] + first);
    }
  }

 private:
  const Matrix<float> out_, x_;
  const std::optional<Matrix<float>> residual_;
  const float factor_, softcap_;
  const bool logits_;
  const Index spans_;
  std::optional<Vector<float>> factors_;
  std::optional<Vector<std::int32_t>> positions_;
  Index rows_ = 0, task_rows_ = 0;
};

[[maybe_unused]] const bool registered = register_op<Scale>("scale");

}  // namespace
}  // namespace hexinfer

// out = rms_norm(x) + residual. A task takes some whole rows.
#include "ops/named.h"

namespace hexinfer {
namespace {

class RmsNorm final : public Op {
 public:
  RmsNorm(const Kernels& isa, const Arguments& given)
      : Op(isa),
        out_("out", given.tensor("out")),
        x_(checked_operand("x", given.tensor("x"), out_)),
        residual_(given.operand("residual", out_)),
        norm_("The norm's weight",
              NormTensor{given.tensor("weight"), given.number("eps").value_or(0)}, out_.columns) {}

  void plan(const StepShape& shape, Schedule& schedule) override {
    rows_ = shape.tokens;
    x_.must_hold(rows_);
    out_.must_hold(rows_);
    if (residual_) residual_->must_hold(rows_);
    task_rows_ = schedule.rows_per_task(rows_);
    schedule.need_private(out_.columns * kFloat);
    if (rows_ > 0) schedule.add(this, 0, ceil_div(rows_, task_rows_));
  }

  void run(int, Index task, const Worker& worker) override {
    for (Index row = task * task_rows_; row < std::min(rows_, (task + 1) * task_rows_); ++row)
      kernels.rms_norm(x_[row], out_.columns, norm_, residual_ ? (*residual_)[row] : nullptr,
                       worker.floats(), out_[row]);
  }

 private:
  const Matrix<float> out_, x_;
  const std::optional<Matrix<float>> residual_;
  const CheckedNorm norm_;
  Index rows_ = 0, task_rows_ = 0;
};

[[maybe_unused]] const bool registered = register_op<RmsNorm>("rms_norm");

}  // namespace
}  // namespace hexinfer

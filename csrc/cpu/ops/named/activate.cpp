// out = activation(x). A task takes some whole rows.
#include "kernels/encoder/abi.h"
#include "ops/named.h"

namespace hexinfer {
namespace {

class Activate final : public Op {
 public:
  Activate(const Kernels& isa, const Arguments& given)
      : Op(isa),
        out_("out", given.tensor("out")),
        x_(checked_operand("x", given.tensor("x"), out_)),
        activation_(RowActivation(given.count("activation") - 1)) {
    require(activation_ < RowActivation::end, "There is no such activation.");
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    rows_ = shape.tokens;
    x_.must_hold(rows_);
    out_.must_hold(rows_);
    task_rows_ = schedule.rows_per_task(rows_);
    if (rows_ > 0) schedule.add(this, 0, ceil_div(rows_, task_rows_));
  }

  void run(int, Index task, const Worker&) override {
    for (Index row = task * task_rows_; row < std::min(rows_, (task + 1) * task_rows_); ++row)
      kernels.encoder->activate(x_[row], out_.columns, activation_, out_[row]);
  }

 private:
  const Matrix<float> out_, x_;
  const RowActivation activation_;
  Index rows_ = 0, task_rows_ = 0;
};

[[maybe_unused]] const bool registered = register_op<Activate>("activate");

}  // namespace
}  // namespace hexinfer

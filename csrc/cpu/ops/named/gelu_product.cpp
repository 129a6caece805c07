// out = gelu(gate) * x, with GELU in its tanh form. A task takes some whole rows.
#include "ops/named.h"

namespace hexinfer {
namespace {

class GeluProduct final : public Op {
 public:
  GeluProduct(const Kernels& isa, const Arguments& given)
      : Op(isa),
        out_("out", given.tensor("out")),
        gate_(checked_operand("gate", given.tensor("gate"), out_)),
        x_(checked_operand("x", given.tensor("x"), out_)) {}

  void plan(const StepShape& shape, Schedule& schedule) override {
    rows_ = shape.tokens;
    for (const Matrix<float>* each : {&gate_, &x_, &out_}) each->must_hold(rows_);
    task_rows_ = schedule.rows_per_task(rows_);
    schedule.need_private(out_.columns * kFloat);
    if (rows_ > 0) schedule.add(this, 0, ceil_div(rows_, task_rows_));
  }

  void run(int, Index task, const Worker& worker) override {
    const Index width = out_.columns;
    float* share = worker.floats();
    for (Index row = task * task_rows_; row < std::min(rows_, (task + 1) * task_rows_); ++row) {
      const float *gate = gate_[row], *x = x_[row];
      float* out = out_[row];
      for (Index i = 0; i < width; ++i)
        share[i] = gate[i] * (kGeluLinear + kGeluCubic * gate[i] * gate[i]);
      kernels.sigmoid(share, width, share);
      for (Index i = 0; i < width; ++i) out[i] = gate[i] * share[i] * x[i];
    }
  }

 private:
  const Matrix<float> out_, gate_, x_;
  Index rows_ = 0, task_rows_ = 0;
};

[[maybe_unused]] const bool registered = register_op<GeluProduct>("gelu_product");

}  // namespace
}  // namespace hexinfer

// The sigmoid and GELU products, and the gated norm. A task takes some whole rows.
#include "kernels/recurrent/abi.h"
#include "ops/named.h"

namespace hexinfer {
namespace {

class Gated : public Op {
 public:
  Gated(const Kernels& isa, const Arguments& given)
      : Op(isa),
        out_("out", given.tensor("out")),
        gate_(checked_operand("gate", given.tensor("gate"), out_)),
        x_(checked_operand("x", given.tensor("x"), out_)) {}

  void plan(const StepShape& shape, Schedule& schedule) final {
    rows_ = shape.tokens;
    for (const Matrix<float>* each : {&gate_, &x_, &out_}) each->must_hold(rows_);
    task_rows_ = schedule.rows_per_task(rows_);
    schedule.need_private(out_.columns * kFloat);
    if (rows_ > 0) schedule.add(this, 0, ceil_div(rows_, task_rows_));
  }

  void run(int, Index task, const Worker& worker) final {
    for (Index row = task * task_rows_; row < std::min(rows_, (task + 1) * task_rows_); ++row)
      run_row(x_[row], gate_[row], worker.floats(), out_[row]);
  }

 protected:
  virtual void run_row(const float* x, const float* gate, float* work, float* out) const = 0;
  Index width() const { return out_.columns; }

 private:
  const Matrix<float> out_, gate_, x_;
  Index rows_ = 0, task_rows_ = 0;
};

class SigmoidProduct final : public Gated {
 public:
  using Gated::Gated;

 private:
  void run_row(const float* x, const float* gate, float*, float* out) const override {
    kernels.recurrent->gate(x, gate, width(), false, out);
  }
};

// GELU is in its tanh form.
class GeluProduct final : public Gated {
 public:
  using Gated::Gated;

 private:
  void run_row(const float* x, const float* gate, float* share, float* out) const override {
    const Index count = width();
    for (Index i = 0; i < count; ++i)
      share[i] = gate[i] * (kGeluLinear + kGeluCubic * gate[i] * gate[i]);
    kernels.sigmoid(share, count, share);
    for (Index i = 0; i < count; ++i) out[i] = gate[i] * share[i] * x[i];
  }
};

class GatedNorm final : public Gated {
 public:
  GatedNorm(const Kernels& isa, const Arguments& given)
      : Gated(isa, given),
        norm_("The norm's weight",
              NormTensor{given.tensor("weight"), given.number("eps").value_or(0)}, width()),
        size_(given.count("size")),
        gate_first_(given.number("gate_first").value_or(0) != 0) {
    require(width() % size_ == 0, "A row of ", width(), " is not made of runs of ", size_, ".");
  }

 private:
  void run_row(const float* x, const float* gate, float* work, float* out) const override {
    if (gate_first_) {
      kernels.recurrent->gate(x, gate, width(), true, work);
      norm_runs(work, out);
    } else {
      norm_runs(x, work);
      kernels.recurrent->gate(work, gate, width(), true, out);
    }
  }

  void norm_runs(const float* x, float* out) const {
    for (Index i = 0; i < width(); i += size_)
      kernels.rms_norm(x + i, size_, {norm_.weight + i, norm_.eps}, nullptr, nullptr, out + i);
  }

  const CheckedNorm norm_;
  const Index size_;
  const bool gate_first_;
};

[[maybe_unused]] const bool registered = register_op<SigmoidProduct>("sigmoid_product") &&
                                         register_op<GeluProduct>("gelu_product") &&
                                         register_op<GatedNorm>("gated_norm");

}  // namespace
}  // namespace hexinfer

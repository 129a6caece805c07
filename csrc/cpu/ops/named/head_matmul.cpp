// Each head's start of `x` times that head's own matrix, which `weights` [heads][rows][columns]
// holds as [inputs][outputs], or `transposed`. With `copies`, a head's other columns follow its
// result unchanged. A task takes one head through a block of rows.
#include "ops/named.h"

namespace hexinfer {
namespace {

constexpr Index kBlockRows = 128;

class HeadMatmuls final : public Op {
 public:
  HeadMatmuls(const Kernels& isa, const Arguments& given)
      : Op(isa),
        x_("x", given.tensor("x")),
        out_("out", given.tensor("out")),
        weights_(given.tensor("weights")),
        transposed_(given.number("transposed").value_or(0) != 0) {
    weights_.expect("weights", {kAnySize, kAnySize, kAnySize}, {Type::f32, Type::f16, Type::bf16});
    heads_ = weights_.shape[0];
    inputs_ = weights_.shape[transposed_ ? 2 : 1], outputs_ = weights_.shape[transposed_ ? 1 : 2];
    require(std::min({heads_, inputs_, outputs_}) > 0, "The weights are empty.");
    x_head_ = x_.columns / heads_;
    copied_ = given.number("copies").value_or(0) != 0 ? x_head_ - inputs_ : 0;
    require(x_head_ >= inputs_ && out_.columns == heads_ * (outputs_ + copied_),
            "The heads of x and out do not fit the weights.");
    require_apart(x_, out_);
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    rows_ = shape.tokens;
    x_.must_hold(rows_), out_.must_hold(rows_);
    const Index inputs = round_up(inputs_, kLanes), outputs = round_up(outputs_, kPanel);
    schedule.need_private((inputs * outputs + kLanes * std::max(inputs, outputs)) * kFloat);
    schedule.add(this, 0, heads_ * ceil_div(rows_, kBlockRows));
  }

  void run(int, Index task, const Worker& worker) override {
    const Index head = task % heads_, first = task / heads_ * kBlockRows;
    const HeadMatmul job = {
        .weights = weights_.data + head * weights_.byte_stride(0),
        .weight_stride = weights_.byte_stride(1),
        .type = weights_.type,
        .transposed = transposed_,
        .rows = std::min(kBlockRows, rows_ - first),
        .inputs = inputs_,
        .outputs = outputs_,
        .x = x_[first] + head * x_head_,
        .out = out_[first] + head * (outputs_ + copied_),
        .x_stride = x_.stride,
        .out_stride = out_.stride,
    };
    kernels.head_matmul(job, worker.floats());
    for (Index row = 0; row < job.rows; ++row)
      std::copy_n(job.x + row * x_.stride + inputs_, copied_,
                  job.out + row * out_.stride + outputs_);
  }

 private:
  const Matrix<float> x_, out_;
  const Tensor weights_;
  const bool transposed_;
  Index heads_ = 0, inputs_ = 0, outputs_ = 0, x_head_ = 0, copied_ = 0;
  Index rows_ = 0;
};

[[maybe_unused]] const bool registered = register_op<HeadMatmuls>("head_matmul");

}  // namespace
}  // namespace hexinfer

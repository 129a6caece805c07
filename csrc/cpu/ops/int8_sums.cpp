// The steps before and after the product, for an int8 layer whose inputs are spread over ranks.
#include "ops/ops.h"

namespace hexinfer {
namespace {

Panels int8_panels(const Layer& layer) {
  const Panels panels = layer.checked_panels();
  require(panels.type == Type::i8, "Only an int8 layer has int32 sums.");
  return panels;
}

class Extremes final : public Op {
 public:
  Extremes(const Kernels& isa, const Layer& layer, const Tensor& x, const Tensor& out)
      : Op(isa), x_("x", x, layer.inputs), out_("out", out, 2), rotation_(layer.rotation) {
    int8_panels(layer);
    require_apart(x_, out_);
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    x_.must_hold(shape.tokens);
    out_.must_hold(shape.tokens);
    schedule.need_private(round_up(x_.columns, kLanes) * kFloat);
    schedule.add(this, 0, shape.tokens);
  }

  void run(int, Index row, const Worker& worker) override {
    kernels.extremes(x_[row], x_.columns, rotation_, worker.floats(), out_[row]);
  }

 private:
  const Matrix<float> x_, out_;
  const Index rotation_;
};

class Finish final : public Op {
 public:
  Finish(const Kernels& isa, Layer layer, const Tensor& sums, const Tensor& extremes,
         const Tensor& out, const std::optional<Tensor>& residual)
      : Op(isa),
        layer_(std::move(layer)),
        panels_(int8_panels(layer_)),
        sums_("sums", sums, layer_.outputs),
        extremes_(checked_extremes(extremes)),
        out_("out", out, layer_.outputs) {
    require_apart(as_words("sums", sums), out_);
    require_apart(extremes_, out_);
    if (residual) residual_ = checked_operand("residual", *residual, out_);
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    sums_.must_hold(shape.tokens);
    extremes_.must_hold(shape.tokens);
    out_.must_hold(shape.tokens);
    if (residual_) residual_->must_hold(shape.tokens);
    schedule.add(this, 0, shape.tokens);
  }

  void run(int, Index row, const Worker&) override {
    const RowScale input =
        kernels.choose_scale(extremes_[row], extremes_.columns, layer_.input_scheme(Type::i8));
    kernels.finish_sums(sums_[row], input.scale, panels_, layer_.outputs,
                        residual_ ? (*residual_)[row] : nullptr, out_[row]);
  }

 private:
  const Layer layer_;
  const Panels panels_;
  const Matrix<std::int32_t> sums_;
  const Matrix<float> extremes_, out_;
  std::optional<Matrix<float>> residual_;
};

}  // namespace

Matrix<float> checked_extremes(const Tensor& extremes) {
  Matrix<float> checked("extremes", extremes);
  require(checked.columns > 0, "extremes must have a column or more.");
  return checked;
}

std::shared_ptr<Op> bind_extremes(const Kernels& isa, const Layer& layer, const Tensor& x,
                                  const Tensor& out) {
  return std::make_shared<Extremes>(isa, layer, x, out);
}

std::shared_ptr<Op> bind_finish(const Kernels& isa, Layer layer, const Tensor& sums,
                                const Tensor& extremes, const Tensor& out,
                                const std::optional<Tensor>& residual) {
  return std::make_shared<Finish>(isa, std::move(layer), sums, extremes, out, residual);
}

}  // namespace hexinfer

// The short causal convolution. A task takes some pieces through all of one sequence's rows, since
// a later row's target may be the source.
#include "kernels/recurrent/abi.h"
#include "ops/checked_states.h"

namespace hexinfer {
namespace {

// A page of each row, if the pieces are of the longest span.
constexpr Index kMostTaskPieces = 8;

class CausalConv final : public Op {
 public:
  CausalConv(const Kernels& isa, const Arguments& given)
      : Op(isa),
        out_("out", given.tensor("out")),
        x_(checked_input(given, "x", out_.columns, out_)),
        weight_("weight", given.tensor("weight"), out_.columns),
        span_(given.count("span")),
        pieces_(out_.columns / span_),
        piece_size_((weight_.rows - 1) * span_),
        silu_(given.number("silu").value_or(0) != 0),
        states_(given, pieces_, piece_size_) {
    require(weight_.rows > 1 && pieces_ > 0 && out_.columns % span_ == 0,
            "A convolution needs two taps or more, and whole spans of channels.");
    if (given.tensors.contains("bias")) bias_.emplace("bias", given.tensor("bias"), out_.columns);
    if (given.tensors.contains("before")) {
      before_ = checked_input(given, "before", out_.columns, out_);
      after_ = checked_input(given, "after", out_.columns, out_);
    }
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    shape_ = shape;
    states_.must_hold(shape);
    for (const Matrix<float>* each : {&x_, &out_}) each->must_hold(shape.tokens);
    if (before_) before_->must_hold(shape.tokens), after_->must_hold(shape.tokens);
    task_pieces_ = std::min(kMostTaskPieces, ceil_div(pieces_, schedule.threads));
    schedule.need_private(task_pieces_ * piece_size_ * kFloat);
    schedule.add(this, 0, shape.sequences * ceil_div(pieces_, task_pieces_));
  }

  void run(int, Index task, const Worker& worker) override {
    const Index tasks = ceil_div(pieces_, task_pieces_), sequence = task / tasks;
    const Index first = task % tasks * task_pieces_, last = std::min(pieces_, first + task_pieces_);
    const auto [start, end] = states_.rows(sequence, shape_);
    const auto history = [&](Index piece) {
      return worker.floats() + (piece - first) * piece_size_;
    };
    for (Index piece = first; start < end && piece < last; ++piece) {
      const float* source = states_.source(sequence, piece);
      source ? std::copy_n(source, piece_size_, history(piece))
             : std::fill_n(history(piece), piece_size_, 0.0f);
    }
    for (Index row = start; row < end; ++row) {
      for (Index piece = first; piece < last; ++piece) {
        convolve(row, piece * span_, history(piece));
        if (float* target = states_.target(row, piece))
          std::copy_n(history(piece), piece_size_, target);
      }
    }
  }

 private:
  void convolve(Index row, Index channel, float* history) const {
    kernels.recurrent->convolve({
        .span = span_,
        .taps = weight_.rows,
        .weight_stride = weight_.stride,
        .x = x_[row] + channel,
        .weight = weight_.data + channel,
        .bias = bias_ ? bias_->data + channel : nullptr,
        .before = before_ ? (*before_)[row] + channel : nullptr,
        .after = after_ ? (*after_)[row] + channel : nullptr,
        .silu = silu_,
        .history = history,
        .out = out_[row] + channel,
    });
  }

  const Matrix<float> out_, x_, weight_;
  const Index span_, pieces_, piece_size_;
  const bool silu_;
  const CheckedStates states_;
  std::optional<Vector<float>> bias_;
  std::optional<Matrix<float>> before_, after_;
  StepShape shape_ = {};
  Index task_pieces_ = 0;
};

[[maybe_unused]] const bool registered = register_op<CausalConv>("causal_conv");

}  // namespace
}  // namespace hexinfer

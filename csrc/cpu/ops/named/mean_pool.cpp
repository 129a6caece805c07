// out[s] = the mean of a run of x's rows, summed in order. A task takes one sequence.
#include "ops/named.h"

namespace hexinfer {
namespace {

class MeanPool final : public Op {
 public:
  MeanPool(const Kernels& isa, const Arguments& given)
      : Op(isa),
        out_("out", given.tensor("out")),
        x_("x", given.tensor("x"), out_.columns),
        firsts_("firsts", given.tensor("firsts")),
        counts_("counts", given.tensor("counts")) {
    require_apart(x_, out_);
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    tokens_ = shape.tokens;
    x_.must_hold(tokens_);
    out_.must_hold(shape.sequences);
    firsts_.must_hold(shape.sequences);
    counts_.must_hold(shape.sequences);
    schedule.add(this, 0, shape.sequences);
  }

  void run(int, Index sequence, const Worker&) override {
    const Index count = counts_.index(sequence, tokens_ + 1, 1);
    const Index first = firsts_.index(sequence, tokens_ - count + 1);
    float* out = out_[sequence];
    for (Index i = 0; i < count; ++i)
      kernels.scale(x_[first + i], out_.columns, 1, 0, i ? out : nullptr, out);
    kernels.scale(out, out_.columns, 1 / float(count), 0, nullptr, out);
  }

 private:
  const Matrix<float> out_, x_;
  const Vector<std::int32_t> firsts_, counts_;
  Index tokens_ = 0;
};

[[maybe_unused]] const bool registered = register_op<MeanPool>("mean_pool");

}  // namespace
}  // namespace hexinfer

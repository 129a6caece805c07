// Norms and rotates each head of x. A task takes some whole rows.
#include "ops/named.h"

namespace hexinfer {
namespace {

std::optional<NormTensor> optional_norm(const Arguments& given) {
  if (!given.tensors.contains("weight")) return std::nullopt;
  return NormTensor{given.tensor("weight"), given.number("eps").value_or(0)};
}

class Rope final : public Op {
 public:
  Rope(const Kernels& isa, const Arguments& given)
      : Op(isa),
        out_("out", given.tensor("out")),
        x_(checked_operand("x", given.tensor("x"), out_)),
        table_("The rope table", given.tensor("table")),
        positions_("positions", given.tensor("positions")),
        norm_("The norm's weight", optional_norm(given), table_.columns) {
    const Index size = table_.columns;
    require(size > 0 && size % 2 == 0 && out_.columns % size == 0,
            "x must hold whole heads of the rope table's width, which must be even.");
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    rows_ = shape.tokens;
    x_.must_hold(rows_);
    out_.must_hold(rows_);
    positions_.must_hold(rows_);
    task_rows_ = schedule.rows_per_task(rows_);
    schedule.need_private(table_.columns * kFloat);
    if (rows_ > 0) schedule.add(this, 0, ceil_div(rows_, task_rows_));
  }

  void run(int, Index task, const Worker& worker) override {
    const Index size = table_.columns, half = size / 2;
    float* head = worker.floats();
    for (Index row = task * task_rows_; row < std::min(rows_, (task + 1) * task_rows_); ++row) {
      const float *cosines = table_[positions_.index(row, table_.rows)], *sines = cosines + half;
      for (Index first = 0; first < out_.columns; first += size) {
        if (norm_.weight)
          kernels.rms_norm(x_[row] + first, size, norm_, nullptr, nullptr, head);
        else
          std::copy_n(x_[row] + first, size, head);
        float *low = out_[row] + first, *high = low + half;
        for (Index i = 0; i < half; ++i) low[i] = head[i] * cosines[i] - head[half + i] * sines[i];
        for (Index i = 0; i < half; ++i) high[i] = head[half + i] * cosines[i] + head[i] * sines[i];
      }
    }
  }

 private:
  const Matrix<float> out_, x_, table_;
  const Vector<std::int32_t> positions_;
  const CheckedNorm norm_;
  Index rows_ = 0, task_rows_ = 0;
};

[[maybe_unused]] const bool registered = register_op<Rope>("rope");

}  // namespace
}  // namespace hexinfer

// Linear and gated linear ops. Once the rows are prepared, each task takes one panel through one
// block of them.
#include "ops/matmul.h"

namespace hexinfer {
namespace {

// Up to this many rows, each thread prepares its own copy: that costs less than a barrier.
constexpr Index kPrivateRows = 2;

class Linear final : public Op {
 public:
  Linear(const Kernels& isa, Matmul matmul, const LinearTensors& tensors)
      : Op(isa),
        matmul_(std::move(matmul)),
        x_("x", tensors.x, matmul_.inputs()),
        out_(tensors.extremes ? as_words("out", tensors.out) : Matrix<float>("out", tensors.out)),
        norm_("The norm's weight", tensors.norm, x_.columns) {
    tensors.out.expect("out", {kAnySize, matmul_.outputs()}, {tensors.out.type});
    require_apart(x_, out_);
    if (tensors.rows) selected_.emplace("rows", *tensors.rows);
    if (tensors.residual) residual_ = checked_operand("residual", *tensors.residual, out_);
    if (!tensors.extremes) return;
    require(matmul_.is_one_int8_layer(), "Only an int8 layer has int32 sums.");
    extremes_ = checked_extremes(*tensors.extremes);
    require_apart(*extremes_, out_);
  }

  void plan(const StepShape& shape, Schedule& schedule) override {
    rows_ = selected_ ? shape.samples : shape.tokens;
    selected_ ? selected_->must_hold(rows_) : x_.must_hold(rows_);
    out_.must_hold(rows_);
    if (residual_) residual_->must_hold(rows_);
    if (extremes_) extremes_->must_hold(rows_);
    if (rows_ == 0) return;

    private_ = rows_ <= kPrivateRows && !matmul_.uses_library();
    block_rows_ = matmul_.block_rows(rows_);
    work_bytes_ = matmul_.work_bytes(std::min(rows_, block_rows_));
    const Index scratch = matmul_.scratch_bytes(rows_);
    schedule.need_private(work_bytes_ + (private_ ? scratch : 0));
    schedule.need_shared(private_ ? 0 : scratch);

    prepare_rows_ = schedule.rows_per_task(rows_);
    if (!private_) schedule.add(this, kPrepare, ceil_div(rows_, prepare_rows_));
    if (matmul_.uses_library()) schedule.add(this, kLibrary, matmul_.layers(), true);
    schedule.add(this, kPanels, ceil_div(rows_, block_rows_) * matmul_.panels());
  }

  void run(int stage, Index task, const Worker& worker) override {
    const Matmul::Rows rows = {private_ ? worker.own + work_bytes_ : worker.shared, rows_};
    if (stage == kPrepare)
      return prepare(rows, task * prepare_rows_, std::min(rows_, (task + 1) * prepare_rows_),
                     worker);
    if (stage == kLibrary) return matmul_.call_library(task, rows);
    if (private_ && worker.first_task) prepare(rows, 0, rows_, worker);
    const Matmul::Output out = {out_.data, out_.stride, residual_ ? residual_->data : nullptr,
                                residual_ ? residual_->stride : 0, bool(extremes_)};
    const Index first = task / matmul_.panels() * block_rows_;
    matmul_.multiply(rows, task % matmul_.panels(), first, std::min(rows_, first + block_rows_),
                     out, worker.floats());
  }

 private:
  enum Stage { kPrepare, kLibrary, kPanels };

  void prepare(const Matmul::Rows& rows, Index first, Index end, const Worker& worker) const {
    for (Index row = first; row < end; ++row) {
      const float* x = x_[selected_ ? selected_->index(row, x_.rows) : row];
      std::span<const float> extremes;
      if (extremes_) extremes = {(*extremes_)[row], std::size_t(extremes_->columns)};
      matmul_.prepare(x, norm_, rows, row, worker.floats(), extremes);
    }
  }

  const Matmul matmul_;
  const Matrix<float> x_, out_;
  const CheckedNorm norm_;
  std::optional<Matrix<float>> residual_, extremes_;
  std::optional<Vector<std::int32_t>> selected_;

  // Of the current run.
  Index rows_ = 0, block_rows_ = 0, prepare_rows_ = 0, work_bytes_ = 0;
  bool private_ = false;
};

}  // namespace

std::shared_ptr<Op> bind_linear(const Kernels& isa, std::vector<Layer> layers,
                                std::optional<Activation> gate, const LinearTensors& tensors) {
  return std::make_shared<Linear>(isa, Matmul(isa, std::move(layers), gate), tensors);
}

}  // namespace hexinfer

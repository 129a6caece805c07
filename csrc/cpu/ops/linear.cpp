// Linear and gated linear ops. The input is normed and quantised once for each distinct scheme
// among the layers. Then each task takes one panel through one block of rows.
#include <tuple>
#include <utility>

#include "ops/ops.h"

namespace hexinfer {
namespace {

// A block of prepared rows stays in L2 while the panels stream past it.
constexpr Index kBlockBytes = 192 << 10;
// Grouped weights are unpacked once for each block, whose totals stay in L1.
constexpr Index kGroupedBlockRows = 96;
// Up to this many rows, each thread prepares its own copy: that costs less than a barrier.
constexpr Index kPrivateRows = 2;

auto fields(const InputScheme& s) {
  return std::tie(s.format, s.rotation, s.dynamic, s.symmetric, s.scale, s.zero_point, s.order,
                  s.group, s.sum_factor);
}

bool in_chunks(const InputScheme& scheme) { return scheme.group > 0; }

class Linear final : public Op {
 public:
  Linear(const Kernels& isa, std::vector<Layer> layers, std::optional<Activation> gate,
         const LinearTensors& tensors)
      : Op(isa),
        gated_(gate),
        activation_(gate.value_or(Activation::silu)),
        x_("x", tensors.x, layers[0].inputs),
        out_(tensors.extremes ? as_words("out", tensors.out) : Matrix<float>("out", tensors.out)),
        norm_("The norm's weight", tensors.norm, x_.columns),
        padded_inputs_(round_up(x_.columns, kLanes)) {
    Index columns = 0;
    for (Layer& layer : layers) {
      require(layer.inputs == x_.columns, "Layers that share an input must have its width.");
      const Panels panels = layer.checked_panels();
      const std::size_t input = input_for(layer.input_scheme(panels.type), bool(layer.matmul));
      const bool is_up = gated_ && !parts_.empty();
      parts_.push_back({layer, panels, input, columns, panel_count_, 0});
      library_ |= bool(layer.matmul);
      if (is_up) continue;
      columns += layer.outputs;
      panel_count_ += layer.panel_count();
    }
    tensors.out.expect("out", {kAnySize, columns}, {tensors.out.type});
    require_apart(x_, out_);
    if (tensors.rows) selected_.emplace("rows", *tensors.rows);
    if (tensors.residual) residual_ = checked_operand("residual", *tensors.residual, out_);
    if (!tensors.extremes) return;
    require(parts_.size() == 1 && parts_[0].panels.type == Type::i8,
            "Only an int8 layer has int32 sums.");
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

    private_ = rows_ <= kPrivateRows && !library_;
    block_rows_ = block_rows();
    // A thread's own space is for preparing rows, and later for gate's and up's grouped totals.
    const Index work =
        2 * kFloat * std::max(round_up(x_.columns, kSlice), std::min(rows_, block_rows_) * kPanel);
    const Index end = lay_out_scratch(private_ ? work : 0);
    schedule.need_private(private_ ? end : work);
    schedule.need_shared(private_ ? 0 : end);

    prepare_rows_ = schedule.rows_per_task(rows_);
    if (!private_) schedule.add(this, kPrepare, ceil_div(rows_, prepare_rows_));
    if (library_) schedule.add(this, kLibrary, Index(parts_.size()), true);
    schedule.add(this, kPanels, ceil_div(rows_, block_rows_) * panel_count_);
  }

  void run(int stage, Index task, const Worker& worker) override {
    std::byte* scratch = private_ ? worker.own : worker.shared;
    if (stage == kPrepare)
      return prepare(task * prepare_rows_, std::min(rows_, (task + 1) * prepare_rows_), scratch,
                     worker);
    if (stage == kLibrary) return call_library(parts_[std::size_t(task)], scratch);
    if (private_ && worker.first_task) prepare(0, rows_, scratch, worker);
    multiply(task % panel_count_, task / panel_count_ * block_rows_, scratch, worker);
  }

 private:
  enum Stage { kPrepare, kLibrary, kPanels };

  struct Input {
    InputScheme scheme;
    Index stride;
    Index rows_at, scales_at;  // in the scratch space
  };

  struct Part {
    Layer layer;
    Panels panels;
    std::size_t input;
    Index first_column, first_panel;
    Index products_at;
  };

  std::size_t input_for(const InputScheme& scheme, bool dense) {
    const Index element = scheme.format == RowFormat::floats ? kFloat
                          : scheme.format == RowFormat::int8 ? kernels.int8_input_bytes
                                                             : 1;
    Index stride = padded_inputs_ * element;
    // An odd number of cache lines, so that a tile's rows do not compete for one set of the cache.
    if (!dense) stride = (ceil_div(stride, kCacheLine) | 1) * kCacheLine;
    if (in_chunks(scheme)) stride = chunk_bytes(scheme);
    for (std::size_t i = 0; i < inputs_.size(); ++i)
      if (fields(inputs_[i].scheme) == fields(scheme) && inputs_[i].stride == stride) return i;
    inputs_.push_back({scheme, stride, 0, 0});
    return inputs_.size() - 1;
  }

  const MatrixUnit* matrix_unit_for(const Input& input) const {
    const MatrixUnit* unit = kernels.matrix_unit;
    const bool suits = unit && rows_ >= unit->least_rows && input.scheme.format == RowFormat::int8;
    return suits ? unit : nullptr;
  }

  Index block_rows() const {
    if (in_chunks(inputs_[0].scheme))
      return block_rows(kGroupedBlockRows * inputs_[0].stride, kSpareRows, 1);
    const MatrixUnit* unit = matrix_unit_for(inputs_[0]);
    return unit ? block_rows(unit->block_bytes, unit->tile_rows, 1)
                : block_rows(kBlockBytes, kernels.tile_rows, 4);
  }

  // Equal blocks of whole tiles.
  Index block_rows(Index block_bytes, Index tile_rows, Index least_tiles) const {
    const Index blocks = ceil_div(rows_ * inputs_[0].stride, block_bytes);
    return std::max(round_up(ceil_div(rows_, blocks), tile_rows), least_tiles * tile_rows);
  }

  Index lay_out_scratch(Index end) {
    const auto take = [&](Index bytes) {
      return std::exchange(end, end + round_up(bytes, kCacheLine));
    };
    for (Input& input : inputs_) {
      input.rows_at = take(input.stride * (in_chunks(input.scheme)
                                               ? rows_ * ceil_div(x_.columns, kChunk) + kSpareRows
                                               : rows_));
      input.scales_at = take(rows_ * Index{sizeof(RowScale)});
    }
    for (Part& part : parts_)
      if (part.layer.matmul) part.products_at = take(rows_ * part.layer.matmul->outputs * kFloat);
    return end;
  }

  InputScheme scheme_at(Index row, const Input& input) const {
    if (!extremes_) return input.scheme;
    const RowScale whole =
        kernels.choose_scale((*extremes_)[row], extremes_->columns, input.scheme);
    InputScheme fixed = input.scheme;
    fixed.dynamic = false, fixed.scale = whole.scale, fixed.zero_point = whole.offset;
    return fixed;
  }

  void prepare(Index first, Index end, std::byte* scratch, const Worker& worker) const {
    for (Index row = first; row < end; ++row) {
      const float* x = x_[selected_ ? selected_->index(row, x_.rows) : row];
      for (const Input& input : inputs_) {
        std::byte* out = scratch + input.rows_at + row * input.stride;
        if (in_chunks(input.scheme))
          kernels.groups->prepare(x, x_.columns, norm_, input.scheme, worker.floats(), out,
                                  rows_ * input.stride);
        else
          kernels.prepare(x, x_.columns, norm_, scheme_at(row, input), worker.floats(), out,
                          reinterpret_cast<RowScale*>(scratch + input.scales_at) + row);
      }
    }
  }

  void call_library(const Part& part, std::byte* scratch) const {
    const LibraryMatmul* matmul = part.layer.matmul.get();
    if (!matmul) return;
    const char* error = matmul->multiply(matmul, scratch + inputs_[part.input].rows_at, rows_,
                                         scratch + part.products_at);
    if (error) refuse("The linear backend failed: ", error, ". Run with --linear-backend native.");
  }

  Factor factor(const Part& part, const std::byte* scratch) const {
    const Input& input = inputs_[part.input];
    const LibraryMatmul* matmul = part.layer.matmul.get();
    return {part.panels,
            scratch + input.rows_at,
            input.stride,
            reinterpret_cast<const RowScale*>(scratch + input.scales_at),
            matmul ? scratch + part.products_at : nullptr,
            matmul ? matmul->outputs : 0,
            rows_ * input.stride};
  }

  void multiply(Index panel, Index first_row, const std::byte* scratch,
                const Worker& worker) const {
    const Part* part = parts_.data();
    while (panel >= part->first_panel + part->layer.panel_count()) ++part;
    LinearArgs args = {
        .main = factor(*part, scratch),
        .up = gated_ ? factor(parts_[1], scratch) : Factor{},
        .gated = gated_,
        .activation = activation_,
        .padded_inputs = padded_inputs_,
        .outputs = part->layer.outputs,
        .out = out_.data + part->first_column,
        .residual = residual_ ? residual_->data + part->first_column : nullptr,
        .out_stride = out_.stride,
        .residual_stride = residual_ ? residual_->stride : 0,
    };
    const Index rows = std::min(rows_ - first_row, block_rows_);
    float* totals = worker.floats();
    for (Factor* each : {&args.main, &args.up}) {
      if (!each->panels.groups) continue;
      kernels.groups->multiply(*each, panel - part->first_panel, first_row, rows, totals);
      each->totals = std::exchange(totals, totals + rows * kPanel);
    }
    const MatrixUnit* unit = matrix_unit_for(inputs_[part->input]);
    if (gated_ && !matrix_unit_for(inputs_[parts_[1].input])) unit = nullptr;
    const Matmuls& matmuls = unit ? unit->matmuls : kernels.matmuls;
    const auto matmul = extremes_ ? matmuls.sums : matmuls.linear;
    matmul(args, panel - part->first_panel, first_row, first_row + rows);
  }

  const bool gated_;
  const Activation activation_;
  const Matrix<float> x_, out_;
  const CheckedNorm norm_;
  const Index padded_inputs_;
  std::optional<Matrix<float>> residual_, extremes_;
  std::optional<Vector<std::int32_t>> selected_;
  std::vector<Part> parts_;
  std::vector<Input> inputs_;
  Index panel_count_ = 0;
  bool library_ = false;

  // Of the current run.
  Index rows_ = 0, block_rows_ = 0, prepare_rows_ = 0;
  bool private_ = false;
};

}  // namespace

std::shared_ptr<Op> bind_linear(const Kernels& isa, std::vector<Layer> layers,
                                std::optional<Activation> gate, const LinearTensors& tensors) {
  require(!layers.empty(), "A linear op needs at least one layer.");
  require(!gate || (layers.size() == 2 && layers[0].outputs == layers[1].outputs),
          "A gated op needs two layers of one shape.");
  return std::make_shared<Linear>(isa, std::move(layers), gate, tensors);
}

}  // namespace hexinfer

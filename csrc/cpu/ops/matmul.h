// Layers that share an input, as the linear and experts ops multiply by them. The input is normed
// and quantised once for each distinct scheme among the layers. Then a call takes one panel
// through one block of rows.
#pragma once

#include <span>

#include "ops/ops.h"

namespace hexinfer {

class Matmul {
 public:
  // One run's prepared rows, in `scratch_bytes(count)` of scratch space.
  struct Rows {
    std::byte* scratch;
    Index count;
  };

  struct Output {
    float* data;
    Index stride;
    const float* residual = nullptr;
    Index residual_stride = 0;
    bool sums = false;  // int32, and not scaled
  };

  // With a `gate`, the layers are the gate and up.
  Matmul(const Kernels&, std::vector<Layer>, std::optional<Activation> gate);

  Index inputs() const { return parts_[0].layer.inputs; }
  Index outputs() const { return outputs_; }
  Index panels() const { return panels_; }
  Index layers() const { return Index(parts_.size()); }
  bool uses_library() const { return library_; }
  bool is_one_int8_layer() const { return layers() == 1 && parts_[0].panels.type == Type::i8; }

  Index scratch_bytes(Index rows) const { return products_at(parts_.size(), rows); }
  // A thread's own space: for preparing a row, and later for gate's and up's grouped totals.
  Index work_bytes(Index block_rows) const;
  // Equal blocks of whole tiles.
  Index block_rows(Index rows) const;

  // With `extremes`, the row is scaled by those and not by its own values.
  void prepare(const float* x, const Norm&, const Rows&, Index row, float* work,
               std::span<const float> extremes = {}) const;
  void call_library(Index layer, const Rows&) const;
  void multiply(const Rows&, Index panel, Index first_row, Index end_row, const Output&,
                float* work) const;

 private:
  struct Input {
    InputScheme scheme;
    Index stride;
  };

  struct Part {
    Layer layer;
    Panels panels;
    std::size_t input;
    Index first_column, first_panel;
  };

  std::size_t input_for(const InputScheme&, bool dense);
  const MatrixUnit* matrix_unit_for(const Input&, Index rows) const;
  Factor factor(const Part&, const Rows&) const;

  // The scratch space has each input's rows and scales, and then each library's products.
  Index values_bytes(const Input&, Index rows) const;
  Index input_at(std::size_t input, Index rows) const;
  Index products_at(std::size_t part, Index rows) const;

  const Kernels& kernels_;
  std::optional<Activation> gate_;
  std::vector<Part> parts_;
  std::vector<Input> inputs_;
  Index outputs_ = 0, panels_ = 0;
  bool library_ = false;
};

}  // namespace hexinfer

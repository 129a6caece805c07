// Binding each op. Everything that Python hands over is checked here, before it is used.
#pragma once

#include <map>
#include <string>

#include "ops/groups.h"
#include "ops/library_matmul.h"
#include "ops/tensor.h"

namespace hexinfer {

using NamedTensors = std::map<std::string, Tensor>;

inline const Tensor& named(const NamedTensors& tensors, const char* name) {
  const auto found = tensors.find(name);
  require(found != tensors.end(), "There is no tensor named ", name, ".");
  return found->second;
}

// One packed layer. Its values are `panels` or, once a library has taken them, `matmul`.
struct Layer {
  Index outputs, inputs;
  std::optional<Tensor> panels;  // [panels, padded inputs * kPanel]
  std::shared_ptr<const LibraryMatmul> matmul;
  std::optional<Tensor> scales, sums, bias;  // [padded outputs]
  Index rotation;
  std::optional<float> input_scale;
  int zero_point;
  bool symmetric;
  // Grouped panels are bytes, [panels, panel_bytes].
  std::shared_ptr<const GroupLayout> groups = nullptr;
  std::optional<Tensor> order = {};  // [inputs]

  Index padded_inputs() const { return round_up(inputs, kLanes); }
  Index panel_count() const { return ceil_div(outputs, kPanel); }
  Panels checked_panels() const;
  InputScheme input_scheme(Type weights) const;
};

// Whether these kernels keep panels of this type in pairs of inputs, for their matrix unit.
inline bool is_paired(const Kernels& isa, Type panels) {
  return isa.bfloat16_unit && panels == Type::bf16;
}

std::shared_ptr<Op> bind_pack(const Kernels&, const Tensor& rows, Layer into, bool plain);
// The tensors are `codes`, and those that the layer's format has.
std::shared_ptr<Op> bind_pack_groups(const Kernels&, const NamedTensors&, Layer into);

Index checked_rotation(Index block, Index inputs);

std::shared_ptr<Op> bind_embed(const Kernels&, const Tensor& tokens, const Tensor& table,
                               const Tensor& out);
std::shared_ptr<Op> bind_embed_packed(const Kernels&, const Tensor& tokens, const Layer& table,
                                      const Tensor& out);

struct LinearTensors {
  Tensor x, out;
  std::optional<NormTensor> norm;
  std::optional<Tensor> residual, rows;
  // If set, rows are scaled by these and not by their own values, and `out` gets int32 sums.
  std::optional<Tensor> extremes = {};
};

// With a `gate`, the layers are the gate and up.
std::shared_ptr<Op> bind_linear(const Kernels&, std::vector<Layer>, std::optional<Activation> gate,
                                const LinearTensors&);

Matrix<float> checked_extremes(const Tensor&);
std::shared_ptr<Op> bind_extremes(const Kernels&, const Layer&, const Tensor& x, const Tensor& out);
std::shared_ptr<Op> bind_finish(const Kernels&, Layer, const Tensor& sums, const Tensor& extremes,
                                const Tensor& out, const std::optional<Tensor>& residual);

struct AttentionLayer {
  Index heads, kv_heads, size;
  std::optional<Index> window;
  float scale;
  std::optional<float> softcap;
  NamedTensors planes;
  float key_scale, value_scale;
};

std::shared_ptr<Op> bind_store(const Kernels&, const AttentionLayer&, const NamedTensors& batch,
                               const Tensor& qkv, const Tensor& rope,
                               const std::optional<NormTensor>& query_norm,
                               const std::optional<NormTensor>& key_norm);
std::shared_ptr<Op> bind_attend(const Kernels&, const AttentionLayer&, const NamedTensors& batch,
                                const Tensor& queries, const Tensor& out);

std::shared_ptr<Op> bind_sample(const Kernels&, const Tensor& logits, const NamedTensors& settings,
                                const NamedTensors& results, Index vocabulary);

}  // namespace hexinfer

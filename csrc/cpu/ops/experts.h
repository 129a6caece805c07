// Binding the experts op.
#pragma once

#include "ops/ops.h"
#include "ops/router.h"

namespace hexinfer {

struct ExpertLayers {
  std::vector<Layer> wide;  // gate and up; or up alone, which then goes through a squared ReLU
  Layer down;
};

struct ExpertsTensors {
  Tensor x, logits, out;
  std::optional<NormTensor> norm;
  std::optional<Tensor> bias, scales;
};

// out += experts(norm(x)), routed by `logits`. A clamp takes the activation's place. The experts
// are those from number `first` on, and any others add nothing.
std::shared_ptr<Op> bind_experts(const Kernels&, const RoutingRule&, Activation,
                                 std::optional<ClampedGate>, std::vector<ExpertLayers>, Index first,
                                 const ExpertsTensors&);

}  // namespace hexinfer

// Choosing one token's experts. Of equal ranks the first wins, so no choice depends on the batch.
#pragma once

#include <span>

#include "ops/tensor.h"

namespace hexinfer {

// ExpertsSpec of src/domain/model/experts.py.
struct RoutingRule {
  Index count, chosen;
  bool sigmoid;
  Index groups, chosen_groups, group_leaders;
  bool normalized;
  float scale;
};

struct Choice {
  std::int32_t expert;
  float share;
};

class Router {
 public:
  Router(const Kernels&, const RoutingRule&, const std::optional<Tensor>& bias,
         const std::optional<Tensor>& scales);

  Index work_bytes() const { return 4 * rule.count * kFloat; }
  // It writes `chosen` choices, the best first.
  void route(const float* logits, float* work, Choice* choices) const;

  const RoutingRule rule;

 private:
  void drop_groups(std::span<float> ranks, float* worth, std::int32_t* order) const;

  const Kernels& kernels_;
  std::optional<Vector<float>> bias_, scales_;
};

}  // namespace hexinfer

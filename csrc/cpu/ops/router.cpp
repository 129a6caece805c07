#include "ops/router.h"

#include <cmath>
#include <limits>
#include <numeric>

namespace hexinfer {
namespace {

// A rank that is not finite becomes -kFar, so that its row still names experts that exist.
constexpr float kFar = 1e30f;
constexpr float kDropped = -std::numeric_limits<float>::infinity();

// Lists the places of all the values in `order`, those of the `count` highest first.
void sort_best(std::span<const float> values, Index count, std::int32_t* order) {
  std::iota(order, order + values.size(), 0);
  std::partial_sort(order, order + count, order + values.size(), [&](auto a, auto b) {
    const float first = values[std::size_t(a)], second = values[std::size_t(b)];
    return first > second || (first == second && a < b);
  });
}

}  // namespace

Router::Router(const Kernels& isa, const RoutingRule& given, const std::optional<Tensor>& bias,
               const std::optional<Tensor>& scales)
    : rule(given), kernels_(isa) {
  require(rule.groups >= 1 && rule.count >= 1 && rule.count % rule.groups == 0, rule.count,
          " experts do not make ", rule.groups, " equal groups.");
  const Index members = rule.count / rule.groups;
  require(rule.chosen_groups >= 1 && rule.chosen_groups <= rule.groups && rule.group_leaders >= 1 &&
              rule.group_leaders <= members && rule.chosen >= 1 &&
              rule.chosen <= rule.chosen_groups * members,
          "A token cannot take ", rule.chosen, " experts from ", rule.chosen_groups, " groups of ",
          members, ".");
  if (bias) bias_.emplace("The router's bias", *bias, rule.count);
  if (scales) scales_.emplace("The router's scales", *scales, rule.count);
}

void Router::route(const float* logits, float* work, Choice* choices) const {
  float *scores = work, *ranks = work + rule.count, *worth = work + 2 * rule.count;
  auto* order = reinterpret_cast<std::int32_t*>(work + 3 * rule.count);
  (rule.sigmoid ? kernels_.sigmoid : kernels_.softmax)(logits, rule.count, scores);
  for (Index expert = 0; expert < rule.count; ++expert) {
    const float rank = bias_ ? scores[expert] + (*bias_)[expert] : scores[expert];
    ranks[expert] = std::abs(rank) < kFar ? rank : -kFar;
  }
  const std::span all_ranks(ranks, std::size_t(rule.count));
  if (rule.chosen_groups < rule.groups) drop_groups(all_ranks, worth, order);
  sort_best(all_ranks, rule.chosen, order);

  float total = 0;
  for (Index i = 0; i < rule.chosen; ++i) total += scores[order[i]];
  total = rule.normalized ? total + 1e-20f : 1;
  for (Index i = 0; i < rule.chosen; ++i)
    choices[i] = {order[i], scores[order[i]] / total *
                                (scales_ ? rule.scale * (*scales_)[order[i]] : rule.scale)};
}

void Router::drop_groups(std::span<float> ranks, float* worth, std::int32_t* order) const {
  const auto groups = std::size_t(rule.groups), members = ranks.size() / groups;
  for (std::size_t group = 0; group < groups; ++group) {
    const std::span own = ranks.subspan(group * members, members);
    sort_best(own, rule.group_leaders, order);
    worth[group] = 0;
    for (Index i = 0; i < rule.group_leaders; ++i) worth[group] += own[std::size_t(order[i])];
  }
  sort_best({worth, groups}, rule.chosen_groups, order);
  for (Index i = rule.chosen_groups; i < rule.groups; ++i)
    std::ranges::fill(ranks.subspan(std::size_t(order[i]) * members, members), kDropped);
}

}  // namespace hexinfer

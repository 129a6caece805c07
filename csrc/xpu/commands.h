// The two bound ops. Binding checks every shape and stride, and a launch checks the step's rows.
#pragma once

#include <map>
#include <string>

#include "jobs.h"
#include "ops/tensor.h"

namespace hexinfer::xpu {

// What both ops are bound to.
struct Layer {
  Heads heads;
  Tensor keys, values;
  float key_scale, value_scale;
  std::map<std::string, Tensor> batch;
};

class StoreCommand {
 public:
  StoreCommand(const Layer& layer, const Tensor& qkv, const Tensor& rope,
               const std::optional<NormTensor>& query_norm,
               const std::optional<NormTensor>& key_norm);
  void run(void* queue, Index tokens) const;

 private:
  StoreJob job_;  // its counts are the most that a step may have
};

class AttendCommand {
 public:
  AttendCommand(const Layer& layer, const Tensor& queries, const Tensor& out, const Tensor& scratch,
                float scale, std::optional<Index> window, int processors);
  void run(void* queue, Index tokens, Index sequences) const;

 private:
  AttendJob job_;  // likewise
};

Heads checked_heads(Index count, Index kv_count, Index size);

}  // namespace hexinfer::xpu

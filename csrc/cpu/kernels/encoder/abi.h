// The kernels of models that keep no cache. Plain data only, for the reason in ../abi.h.
#pragma once

#include "kernels/abi.h"

namespace hexinfer {

// In the order of Activation in src/ports/ops/activate.py.
enum class RowActivation { gelu, gelu_tanh, relu, relu2, tanh, end };

// The queries that share one copy of each key and value.
constexpr Index kVarlenQueries = 8 * kPanel;

// Some queries of one head of one sequence. The pointers are to that head of its first token.
struct VarlenTile {
  const float *queries, *keys, *values;
  float* out;
  Index query_stride, key_stride, value_stride, out_stride;
  Index size, length;
  Index first, count;  // a multiple of kVarlenQueries, and at most that many
  float scale;
  bool causal;
};

struct EncoderKernels {
  // In these two, `out` may be `x`.
  void (*layer_norm)(const float* x, Index count, const Norm&, const float* bias, float* out);
  void (*activate)(const float* x, Index count, RowActivation, float* out);
  Index (*varlen_work)(Index size);
  void (*attend_varlen)(const VarlenTile&, float* work);
};

}  // namespace hexinfer

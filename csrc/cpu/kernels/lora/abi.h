// What the LoRA op and each ISA's kernels for it agree on. Plain data only, as in ../abi.h.
#pragma once

#include "kernels/abi.h"

namespace hexinfer {

constexpr Index kShrinkRanks = 4;  // rows of A that are read together

// out[rows][ranks] = x[rows][inputs] x a[ranks][inputs] transposed, for up to kShrinkRanks ranks.
struct ShrinkArgs {
  const float* x;
  const std::byte* a;
  const std::byte* next;  // the weights that are likely read after these
  Type type;
  float* out;
  Index rows, ranks, inputs;
  Index x_stride, out_stride;
};

// One layer's output, base + shrunk[rows][rank] x b[panels][rank][kPanel]. The rank may be 0.
struct AdaptedLayer {
  const float* base;
  const float* shrunk;
  const std::byte* b;
  Index rank;
};

struct ExpandArgs {
  AdaptedLayer main, up;
  bool gated;
  Activation activation;
  Type type;
  float* out;  // may be `main.base`
  Index rows, outputs;
  Index base_stride, shrunk_stride, out_stride;
  Index panel_stride;  // in bytes
};

struct LoraKernels {
  void (*shrink)(const ShrinkArgs&);
  void (*expand)(const ExpandArgs&, Index first_panel, Index end_panel);
};

}  // namespace hexinfer

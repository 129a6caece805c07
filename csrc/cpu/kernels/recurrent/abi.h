// The kernels of hybrid models. Plain data only, for the reason in ../abi.h.
#pragma once

#include "kernels/abi.h"

namespace hexinfer {

// The most tokens in one call of `scan`.
constexpr Index kScanTokens = 64;

// One head's columns of some consecutive rows.
struct HeadRows {
  float* first;
  Index stride;
};

// Some tokens of one sequence, for one head. States are [key_size][value_size].
struct ScanBlock {
  Index key_size, value_size, count;
  HeadRows q, k, v, dt, out;
  HeadRows beta;  // null for Mamba-2, which has `skip` instead
  float skip, rate, bias, least_step, most_step;
  // With neither of these two, it starts from zeros.
  const float* source;
  bool resumes;                 // from the state that the call before left in `work`
  float* targets[kScanTokens];  // or null; the last one being null leaves the state in `work`
  const float* ahead;           // the state that this thread is likely to need next, or null
};

// One token, for the `span` channels of one piece of the state.
struct ConvRow {
  Index span, taps, weight_stride;
  const float *x, *weight;
  const float *bias, *before, *after;  // or null
  bool silu;
  float* history;  // [taps - 1][span], which moves on by a token
  float* out;
};

struct RecurrentKernels {
  Index (*scan_work)(Index key_size, Index value_size);
  void (*scan)(const ScanBlock&, float* work);
  void (*convolve)(const ConvRow&);
  // out = x * sigmoid(gate), or x * silu(gate). `out` may be either.
  void (*gate)(const float* x, const float* gate, Index count, bool silu, float* out);
};

}  // namespace hexinfer

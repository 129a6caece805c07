// The short convolution and the gates, on one row.
#pragma once

#include "kernels/math.h"
#include "kernels/recurrent/abi.h"

namespace hexinfer {
namespace {

HEXINFER_INLINE FP32Vec16 times_sigmoid(const FP32Vec16& x, const FP32Vec16& gate) {
  return x / (all(1) + exp(all(0) - gate));
}

void gate(const float* x, const float* gates, Index count, bool silu, float* out) {
  for (Index i = 0; i < count; i += kLanes) {
    const FP32Vec16 value = load(x + i, count - i), g = load(gates + i, count - i);
    store(times_sigmoid(silu ? value * g : value, g), out + i, count - i);
  }
}

void convolve(const ConvRow& given) {
  const ConvRow row = given;  // so that no store can alias its fields
  for (Index i = 0; i < row.span; i += kLanes) {
    const Index left = row.span - i;
    FP32Vec16 x = load(row.x + i, left), sum = row.bias ? load(row.bias + i, left) : all(0);
    if (row.before) x = x * load(row.before + i, left);
    // From the newest input back, each taking the place of the one before it.
    for (Index tap = row.taps - 1; tap > 0; --tap) {
      sum = fma(x, load(row.weight + tap * row.weight_stride + i, left), sum);
      float* place = row.history + (tap - 1) * row.span + i;
      const FP32Vec16 older = load(place, left);
      store(x, place, left);
      x = older;
    }
    sum = fma(x, load(row.weight + i, left), sum);
    if (row.silu) sum = times_sigmoid(sum, sum);
    store(row.after ? sum * load(row.after + i, left) : sum, row.out + i, left);
  }
}

}  // namespace
}  // namespace hexinfer

// Making one float row's codes and scales at load, as src/ports/ops/quantize.py describes.
#pragma once

#include "kernels/groups/abi.h"
#include "kernels/quantize.h"

namespace hexinfer {
namespace {

template <typename T>
T* row_of(const ByteRows& rows, Index row) {
  return reinterpret_cast<T*>(rows.data + row * rows.stride);
}

inline void read_floats(const QuantizeArgs& args, Index row, float* work) {
  const Index count = padded(args.inputs, kChunk);
  widen(row_of<std::byte>(args.values, row), args.type, args.inputs, 1, work);
  for (Index k = args.inputs; k < count; ++k) work[k] = 0;
  rotate(work, count, args.rotation);
}

HEXINFER_INLINE FP32Vec16 nearest_level(const FP32Vec16& x, const FP32Vec16& inverse, float zero) {
  const FP32Vec16 shifted = fma(x, inverse, all(kRounder));
  return min(max(shifted, all(kRounder - zero)), all(kRounder + zero - 1)) - all(kRounder);
}

// Each lane tries one reach, and fits a scale to the levels that it gives.
inline float best_scale(const float* group, const FP32Vec16& reaches, float zero) {
  const auto [below, above, finite] = reach_of(group, kSlice);
  const float peak = below >= above ? -below : above;
  if (!finite) return __builtin_nanf("");
  if (__builtin_fabsf(peak) < 0x1p-60f) return 0;
  const FP32Vec16 inverse = (all(-zero) - reaches) / all(peak);
  FP32Vec16 along[2] = {all(0), all(0)}, squares[2] = {all(0), all(0)};
  HEXINFER_UNROLL
  for (Index k = 0; k < kSlice; ++k) {
    const FP32Vec16 level = nearest_level(all(group[k]), inverse, zero);
    along[k % 2] = fma(group[k], level, along[k % 2]);
    squares[k % 2] = fma(level, level, squares[k % 2]);
  }
  const FP32Vec16 fitted = (along[0] + along[1]) / (squares[0] + squares[1]);
  const FP32Vec16 explained = (along[0] + along[1]) * fitted;
  return max_of(if_less(explained, all(max_of(explained)), all(-kInfinity), fitted));
}

void search_row(const QuantizeArgs& args, Index row, float* work) {
  read_floats(args, row, work);
  const float zero = float(1 << (args.bits - 1));
  for (Index first = 0; first < args.inputs; first += kChunk) {
    alignas(64) float scales[kLanes] = {};
    for (Index slice = 0; slice < kChunkSlices; ++slice)
      scales[slice] = best_scale(work + first + slice * kSlice, load(args.reaches), zero);
    const auto [below, above, finite] = reach_of(scales, kChunkSlices);
    BFloat& stored = row_of<BFloat>(args.into.scales, row)[first / kChunk];
    encode(finite ? (below > above ? below : above) / 127 : __builtin_nanf(""), stored);
    const float of_block = bits_as<float>(std::uint32_t(stored) << 16);

    for (Index k = first; k < least(args.inputs, first + kChunk); k += kSlice) {
      const float steps = of_block > 0 ? scales[(k - first) / kSlice] / of_block : 0;
      const Index subscale = most(-127, least(127, Index(steps + kRounder - kRounder)));
      row_of<std::int8_t>(args.into.subscales, row)[k / kSlice] = std::int8_t(subscale);
      const FP32Vec16 inverse = all(subscale ? 1 / (float(subscale) * of_block) : 0);
      for (Index i = k; i < least(args.inputs, k + kSlice); i += kLanes)
        store(INT8Vec16(nearest_level(load(work + i), inverse, zero) + all(zero)),
              row_of<std::int8_t>(args.into.codes, row) + i, args.inputs - i);
    }
  }
}

void round_row_to_fp8(const QuantizeArgs& args, Index row, float* work) {
  read_floats(args, row, work);
  const auto [below, above, finite] = reach_of(work, args.inputs);
  const float scale = finite ? (below > above ? below : above) / 448 : __builtin_nanf("");
  for (Index first = 0; first < args.inputs; first += kChunk)
    row_of<float>(args.into.scales, row)[first / kChunk] = scale;
  const float divisor = scale > 0 ? scale : 1;
  E4M3* __restrict codes = row_of<E4M3>(args.into.codes, row);
  for (Index k = 0, count = args.inputs; k < count; ++k) encode(work[k] / divisor, codes[k]);
}

}  // namespace
}  // namespace hexinfer

// Preparing one input row for grouped weights. abi.h has its format.
#pragma once

#include "kernels/groups/abi.h"
#include "kernels/quantize.h"

#include HEXINFER_GROUPS_HEADER

namespace hexinfer {
namespace {

// The largest size, from `floor` up, or infinity if one is NaN. An ISA may overload it.
template <typename Vector>
HEXINFER_INLINE float peak_of(const Vector& left, const Vector& right, float floor) {
  const Vector sizes = max(max(abs(left), abs(right)), all(floor));
  const Vector finite = (left - left) + (right - right);
  return max_of(if_less(finite, all(1), sizes, all(kInfinity)));
}

// A slice has one scale. If it is not finite that is NaN, so that it cannot pass for a result.
HEXINFER_INLINE void quantize_slice(const float* x, const InputScheme& scheme, std::int8_t* out,
                                    InputGroup* groups) {
  const FP32Vec16 left = load(x), right = load(x + kLanes);
  const float peak = peak_of(left, right, 0x1p-100f);
  const float scale = peak < kInfinity ? peak / 127 : __builtin_nanf("");
  const auto rounded = [&](const FP32Vec16& half, std::int8_t* bytes) {
    const FP32Vec16 whole = fma(half, all(127 / peak), all(kRounder)) - all(kRounder);
    INT8Vec16(whole).store(bytes);
    return whole;
  };
  const FP32Vec16 first = rounded(left, out), second = rounded(right, out + kLanes);
  const auto group = [&](const FP32Vec16& whole) {
    return InputGroup{scale, sum_of(whole) * scale * scheme.sum_factor};
  };
  if (scheme.group == kSlice)
    groups[0] = group(first + second);
  else
    groups[0] = group(first), groups[1] = group(second);
}

void prepare_groups(const float* x, Index inputs, const Norm& norm, const InputScheme& scheme,
                    float* work, std::byte* out, Index chunk_stride) {
  const Index count = padded(inputs, kSlice);
  if (norm.weight) {
    rms_norm(x, inputs, norm, work + count * bool(scheme.order));
    x = work + count * bool(scheme.order);
  }
  if (scheme.order) {
    // An index is kept in range here too, as its tensor could change after it was checked.
    for (Index k = 0; k < inputs; ++k)
      work[k] = x[least(std::uint32_t(scheme.order[k]), inputs - 1)];
  } else if (x != work) {
    __builtin_memcpy(work, x, std::size_t(inputs) * sizeof(float));
  }
  for (Index k = inputs; k < count; ++k) work[k] = 0;
  rotate(work, count, scheme.rotation);

  for (Index first = 0; first < count; first += kChunk, out += chunk_stride) {
    const Index size = least(kChunk, count - first);
    if (scheme.format == RowFormat::float_chunks) {
      __builtin_memcpy(out, work + first, std::size_t(size) * sizeof(float));
      continue;
    }
    auto* groups = reinterpret_cast<InputGroup*>(out + kChunk);
    for (Index k = 0; k < size; k += kSlice, groups += scheme.group == kSlice ? 1 : 2)
      quantize_slice(work + first + k, scheme, reinterpret_cast<std::int8_t*>(out) + k, groups);
  }
}

}  // namespace
}  // namespace hexinfer

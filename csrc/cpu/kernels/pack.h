// Packing weights into panels (see abi.h), rotating and quantising float ones if asked.
#pragma once

#include "kernels/quantize.h"

namespace hexinfer {
namespace {

// One channel's `count` values go to their places in a panel. The padding stays 0.
template <Index Group, typename T>
void interleave(const T* row, Index count, T* first_group) {
  for (Index k = 0; k < count; k += Group)
    __builtin_memcpy(first_group + k * kPanel, row + k, Group * sizeof(T));
}

inline void pack_int8_channel(const PackArgs& args, Index channel, std::int8_t* panel,
                              float* work) {
  const Index count = padded(args.inputs, kLanes);
  const std::byte* source = args.rows + channel * args.row_stride;
  auto* row = reinterpret_cast<std::int8_t*>(work + count);
  if (args.row_type == Type::i8) {
    __builtin_memset(row + count - kLanes, 0, kLanes);
    __builtin_memcpy(row, source, std::size_t(args.inputs));
  } else {
    all(0).store(work + count - kLanes);
    widen(source, args.row_type, args.inputs, 1, work);
    rotate(work, count, args.rotation);
    const RowScale scale = choose_scale(work, count, kSymmetricRows);
    quantize(work, count, scale, row);
    args.panels.scales[channel] = scale.scale;
  }
  std::int32_t sum = 0;
  for (Index k = 0; k < args.inputs; ++k) sum += row[k];
  args.panels.sums[channel] = sum;
  if (args.plain)
    __builtin_memcpy(panel + channel % kPanel * count, row, std::size_t(count));
  else
    interleave<kInt8Group>(row, count, panel + channel % kPanel * kInt8Group);
}

// The reverse, for one channel of float panels that are `step` channels wide.
void read_channel(const std::byte* values, Type type, Index count, Index step, bool paired,
                  float* out) {
  if (!paired) return widen(values, type, count, step, out);
  const auto* pairs = reinterpret_cast<const BFloat*>(values);
  for (Index k = 0; k < count; ++k)
    out[k] = bits_as<float>(std::uint32_t(pairs[k / 2 * 2 * step + k % 2]) << 16);
}

void pack(const PackArgs& args, Index panel, float* work) {
  std::byte* values = args.panels.values + panel * args.panels.stride;
  for (Index channel = panel * kPanel; channel < least(args.outputs, (panel + 1) * kPanel);
       ++channel) {
    const std::byte* row = args.rows + channel * args.row_stride;
    const Index place = channel % kPanel;
    if (args.panels.type == Type::i8) {
      pack_int8_channel(args, channel, reinterpret_cast<std::int8_t*>(values), work);
    } else if (args.plain) {
      float* out = reinterpret_cast<float*>(values) + place * padded(args.inputs, kLanes);
      widen(row, args.row_type, args.inputs, 1, out);
    } else if (args.paired) {
      const auto* from = reinterpret_cast<const BFloat*>(row);
      BFloat* pairs = reinterpret_cast<BFloat*>(values) + 2 * place;
      const Index even = args.inputs / 2 * 2;
      interleave<2>(from, even, pairs);
      if (even < args.inputs) pairs[even * kPanel] = from[even];
    } else {
      with_float_type(args.row_type, [&]<typename T>(T) {
        interleave<1>(reinterpret_cast<const T*>(row), args.inputs,
                      reinterpret_cast<T*>(values) + place);
      });
    }
  }
}

}  // namespace
}  // namespace hexinfer

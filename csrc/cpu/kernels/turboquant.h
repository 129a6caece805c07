// TurboQuant: packing one head of one token, and reading it back a vector at a time.
//
// ports/turboquant.py defines the format. Keys are read as they were rotated, so attention rotates
// its queries instead of turning any key back.
#pragma once

#include "kernels/float_tile.h"
#include "kernels/slot.h"

namespace hexinfer {
namespace {

constexpr float kLargestHalf = 65504;

// rows[count][size] x rotation, for up to kTileRows rows. `out` is written in whole panels.
inline void rotate_heads(const Attention& layer, Index count, const float* rows, Index stride,
                         float* out, Index out_stride) {
  for (Index d = 0; d < layer.size; d += kPanel)
    float_matmul(count, rows, stride, layer.rotation + d * layer.size, layer.size, out + d,
                 out_stride);
}

// It keeps a NaN.
HEXINFER_INLINE FP32Vec16 saturated(const FP32Vec16& v) {
  return min(all(kLargestHalf), max(all(-kLargestHalf), v));
}

// `codes` are whole numbers.
inline void write_codes(const CacheSide& side, Slot slot, Index head, const float* codes,
                        Index size) {
  std::uint8_t* out = at<std::uint8_t>(side.values, slot, head);
  const auto field = [&](Index first, int from_bit, int bits) {
    unsigned byte = 0;
    for (int i = 0; i < 8 / bits; ++i)
      byte |= (unsigned(codes[first + i]) >> from_bit & ((1u << bits) - 1)) << (i * bits);
    return std::uint8_t(byte);
  };
  if (side.bits == 4) {
    for (Index i = 0; i < size; i += 2) out[i / 2] = field(i, 0, 4);
    return;
  }
  for (Index i = 0; i < size; i += 4) out[i / 4] = field(i, 0, 2);
  out = at<std::uint8_t>(side.top_bits, slot, head);
  for (Index i = 0; i < size; i += 8) out[i / 8] = field(i, 2, 1);
}

inline void pack_key(const Attention& layer, Slot slot, Index head, const float* key) {
  const Index size = layer.size, magnitudes = Index{1} << (layer.key.bits - 1);
  const float* levels = layer.key.levels;
  alignas(64) float bounded[kLargestPackedHead], turned[kLargestPackedHead];
  FP32Vec16 squares = all(0), decoded_squares = all(0);
  for (Index i = 0; i < size; i += kLanes) {
    const FP32Vec16 v = saturated(load(key + i, size - i));
    v.store(bounded + i);
    squares = fma(v, v, squares);
  }
  const float length_squared = sum_of(squares);
  const float rms = __builtin_sqrtf(length_squared / float(size));
  rotate_heads(layer, 1, bounded, 0, turned, 0);
  for (Index i = 0; i < size; i += kLanes) {
    const FP32Vec16 v = FP32Vec16::load(turned + i) / all(rms > 0 ? rms : 1), distance = abs(v);
    FP32Vec16 code = all(0), level = all(levels[0]);
    for (Index next = 1; next < magnitudes; ++next) {
      const FP32Vec16 edge = all((levels[next - 1] + levels[next]) / 2);
      code = if_less(edge, distance, all(float(next)), code);
      level = if_less(edge, distance, all(levels[next]), level);
    }
    if_less(v, all(0), code + all(float(magnitudes)), code).store(turned + i);
    if (size - i < kLanes) level = first_of(level, all(0), size - i);
    decoded_squares = fma(level, level, decoded_squares);
  }
  write_codes(layer.key, slot, head, turned, size);
  encode(__builtin_sqrtf(length_squared / sum_of(decoded_squares)),
         *at<Half>(layer.key.scales, slot, head));
}

inline void pack_value(const Attention& layer, Slot slot, Index head, const float* value) {
  const Index size = layer.size;
  const float last_code = float((1 << layer.value.bits) - 1);
  alignas(64) float codes[kLargestPackedHead];
  FP32Vec16 low = all(kLargestHalf), high = all(-kLargestHalf), poison = all(0);
  for (Index i = 0; i < size; i += kLanes) {
    const FP32Vec16 v = saturated(load(value + i, size - i));
    v.store(codes + i);
    low = min(low, v, size - i);
    high = max(high, v, size - i);
    poison = poison + (v - v);
  }
  const float lowest = sum_of(poison) - max_of(all(0) - low);
  Half* range = at<Half>(layer.value.scales, slot, head);
  encode(lowest, range[0]);
  encode((max_of(high) - lowest) / last_code, range[1]);
  const float minimum = decode(range[0]), step = decode(range[1]);
  for (Index i = 0; i < size; i += kLanes) {
    const FP32Vec16 steps =
        step > 0 ? (FP32Vec16::load(codes + i) - all(minimum)) / all(step) : all(0);
    (min(max(steps, all(0)), all(last_code)) + all(kRounder) - all(kRounder)).store(codes + i);
  }
  write_codes(layer.value, slot, head, codes, size);
}

// The bits of 16 codes, or of the last 8. Every processor that we build for is little-endian.
template <typename Whole, typename FirstHalf>
HEXINFER_INLINE Whole read_bits(const std::uint8_t* row, Index first, Index size) {
  const auto read = [&]<typename T>(T bits) {
    __builtin_memcpy(&bits, row + first / kLanes * Index{sizeof(Whole)}, sizeof bits);
    return Whole{bits};
  };
  return size - first >= kLanes ? read(Whole{}) : read(FirstHalf{});
}

// One token's key or value: offset + scale * levels[code].
template <int Bits, bool IsKey>
struct PackedHead {
  const std::uint8_t *codes, *top_bits;
  float scale, offset;

  static HEXINFER_INLINE PackedHead of(const CacheSide& side, Slot slot, Index head) {
    const Half* numbers = at<Half>(side.scales, slot, head);
    return {at<std::uint8_t>(side.values, slot, head),
            Bits == 3 ? at<std::uint8_t>(side.top_bits, slot, head) : nullptr,
            decode(numbers[IsKey ? 0 : 1]), IsKey ? 0 : decode(numbers[0])};
  }

  HEXINFER_INLINE void prefetch(Index size) const {
    for (Index i = 0; i < size / (Bits == 4 ? 2 : 4); i += 64) __builtin_prefetch(codes + i);
    if constexpr (Bits == 3) __builtin_prefetch(top_bits);
  }

  HEXINFER_INLINE FP32Vec16 read(const CacheSide& side, Index first, Index size) const {
    const FP32Vec16 levels = [&] {
      if constexpr (Bits == 4)
        return look_up(side.levels, read_bits<std::uint64_t, std::uint32_t>(codes, first, size));
      else
        return look_up(side.levels, read_bits<std::uint32_t, std::uint16_t>(codes, first, size),
                       read_bits<std::uint16_t, std::uint8_t>(top_bits, first, size));
    }();
    return IsKey ? levels * all(scale) : fma(scale, levels, all(offset));
  }
};

}  // namespace
}  // namespace hexinfer

// Loading and storing each number format, whole vectors or the first few lanes. An ISA that can
// work on the first few supplies `load_first` and `store_first`; the others go through a buffer.
#pragma once

#include HEXINFER_ISA_HEADER

namespace hexinfer {
namespace {

template <typename T>
HEXINFER_INLINE FP32Vec16 load(const T* p) {
  return FP32Vec16::load(p);
}

// Both fp8 formats are a float16 with fewer bits. As templates, these yield to an ISA's own.
template <typename = void>
HEXINFER_INLINE FP32Vec16 load(const E5M2* p) {
  Half halves[kLanes];
  for (int i = 0; i < kLanes; ++i) halves[i] = Half(std::uint16_t(std::uint16_t(p[i]) << 8));
  return FP32Vec16::load(halves);
}

template <typename = void>
HEXINFER_INLINE FP32Vec16 load(const E4M3* p) {
  Half halves[kLanes];
  for (int i = 0; i < kLanes; ++i)
    halves[i] = Half(std::uint16_t(std::uint16_t(std::int8_t(p[i])) << 7 & 0xbf80));
  return FP32Vec16::load(halves) * FP32Vec16::all(256);
}

// Reads at most `count` values. The other lanes are 0.
template <typename T, typename Vector = FP32Vec16>
HEXINFER_INLINE Vector load(const T* p, Index count) {
  if (count >= kLanes) return load(p);
  if constexpr (requires { Vector::load_first(p, count); }) return Vector::load_first(p, count);
  T some[kLanes] = {};
  for (Index i = 0; i < count; ++i) some[i] = p[i];
  return load(static_cast<const T*>(some));
}

// Writes at most `count` lanes.
template <typename Vector, typename T>
HEXINFER_INLINE void store(const Vector& vector, T* p, Index count) {
  if (count >= kLanes) return vector.store(p);
  if constexpr (requires { vector.store_first(p, count); }) return vector.store_first(p, count);
  T lanes[kLanes];
  vector.store(lanes);
  for (Index i = 0; i < count; ++i) p[i] = lanes[i];
}

// Rounds to nearest even in a smaller float format, saturating at `largest`.
template <int ExponentBits, int FractionBits>
HEXINFER_INLINE std::uint32_t narrow(float value, float largest) {
  constexpr std::uint32_t dropped = 23 - FractionBits;
  constexpr std::uint32_t rebias = (128u - (1u << (ExponentBits - 1))) << 23;
  constexpr std::uint32_t nan = (1u << (ExponentBits + FractionBits)) - 1;
  const std::uint32_t bits = bits_as<std::uint32_t>(value), size = bits & 0x7fffffff;
  const std::uint32_t limit = bits_as<std::uint32_t>(largest);
  const std::uint32_t clamped = size < limit ? size : limit;
  const std::uint32_t half_up = (1u << (dropped - 1)) - 1 + (clamped >> dropped & 1);
  const std::uint32_t normal = (clamped - rebias + half_up) >> dropped;
  // Adding this power of two leaves a subnormal's digits, rounded, in the low bits.
  constexpr std::uint32_t shifter = rebias + ((dropped + 1) << 23);
  const std::uint32_t subnormal =
      bits_as<std::uint32_t>(bits_as<float>(clamped) + bits_as<float>(shifter)) - shifter;
  // Masks, where a branch would keep the compiler from vectorising.
  const std::uint32_t is_small = -std::uint32_t(clamped < rebias + (1u << 23));
  const std::uint32_t is_nan = -std::uint32_t(size > 0x7f800000);
  const std::uint32_t code = (subnormal & is_small) | (normal & ~is_small) | (nan & is_nan);
  return code | (bits >> 31) << (ExponentBits + FractionBits);
}

HEXINFER_INLINE void encode(float value, float& out) { out = value; }
HEXINFER_INLINE void encode(float value, Half& out) { out = Half(narrow<5, 10>(value, 65504)); }
HEXINFER_INLINE void encode(float value, BFloat& out) {
  out = BFloat(narrow<8, 7>(value, 0x1.fep127f));
}
HEXINFER_INLINE void encode(float value, E4M3& out) { out = E4M3(narrow<4, 3>(value, 448)); }
HEXINFER_INLINE void encode(float value, E5M2& out) { out = E5M2(narrow<5, 2>(value, 57344)); }

HEXINFER_INLINE float decode(Half value) {
  const std::uint32_t half = std::uint32_t(value), size = half & 0x7fff;
  const std::uint32_t rebias = (size >= 0x7c00 ? 224u : 112u) << 23;
  const float magnitude =
      size < 0x400 ? float(size) * 0x1p-24f : bits_as<float>((size << 13) + rebias);
  return bits_as<float>(bits_as<std::uint32_t>(magnitude) | (half & 0x8000) << 16);
}

// Call `body` with a value of the C++ type that stores `type`.
template <typename Body>
HEXINFER_INLINE auto with_float_type(Type type, Body body) {
  if (type == Type::f16) return body(Half{});
  if (type == Type::bf16) return body(BFloat{});
  return body(float{});
}

template <typename Body>
HEXINFER_INLINE auto with_cache_type(Type type, Body body) {
  if (type == Type::e4m3) return body(E4M3{});
  if (type == Type::e5m2) return body(E5M2{});
  if (type == Type::i8) return body(std::int8_t{});
  return with_float_type(type, body);
}

// out[i] = values[i * step]
inline void widen(const std::byte* values, Type type, Index count, Index step, float* out) {
  with_float_type(type, [&]<typename T>(T) {
    const T* from = reinterpret_cast<const T*>(values);
    for (Index i = 0; i < count; i += kLanes) {
      if (step == 1) {
        store(load(from + i, count - i), out + i, count - i);
        continue;
      }
      T gathered[kLanes] = {};
      for (Index lane = 0; lane < least(kLanes, count - i); ++lane)
        gathered[lane] = from[(i + lane) * step];
      store(load(gathered, kLanes), out + i, count - i);
    }
  });
}

}  // namespace
}  // namespace hexinfer

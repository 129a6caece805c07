// Loads and stores of a few neighbouring elements, in any format.
//
// The format is a branch that every lane takes alike, and not a template parameter: a kernel for
// each pair of formats would make eight times as many to compile.
#pragma once

#include <limits>
#include <sycl/sycl.hpp>

#include "jobs.h"

#define HEXINFER_UNROLL _Pragma("unroll")
#define HEXINFER_ROLLED _Pragma("nounroll")

namespace hexinfer::xpu {

constexpr int kLanes = 16;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <int N>
using Floats = sycl::vec<float, N>;
template <int N>
using Codes = sycl::vec<std::uint16_t, N>;

template <typename T>
constexpr T pieces(T size, T piece) {
  return (size + piece - 1) / piece;
}

inline bool is_fp8(Format format) { return format == Format::e4m3 || format == Format::e5m2; }

inline float from_f16(unsigned code) { return sycl::bit_cast<sycl::half>(std::uint16_t(code)); }

// Moved into a float16's fields, an e4m3 is 256 times too small, subnormals included.
inline float from_e4m3(unsigned code) {
  const unsigned magnitude = code & 0x7f;
  return 256 * from_f16((code & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7));
}

// The nearest code of a narrower float, ties to even. It saturates at `largest`, and keeps a NaN.
template <int kExponent, int kMantissa>
unsigned narrowed(float value, float largest) {
  constexpr int kBias = (1 << (kExponent - 1)) - 1, kDropped = 23 - kMantissa;
  constexpr unsigned kSign = 1u << (kExponent + kMantissa);
  const float magnitude = sycl::fmin(sycl::fabs(value), largest);
  const auto bits = sycl::bit_cast<unsigned>(magnitude);
  unsigned code = (bits + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  if constexpr (kExponent < 8) {
    constexpr float kLeastNormal = 1.f / (1 << (kBias - 1));
    code = magnitude < kLeastNormal
               ? unsigned(sycl::rint(magnitude * ((1 << kMantissa) / kLeastNormal)))
               : code - ((127 - kBias) << kMantissa);
  }
  return (sycl::isnan(value) ? kSign - 1 : code) | (sycl::bit_cast<int>(value) < 0 ? kSign : 0);
}

inline unsigned encoded(Format format, float value) {
  if (format == Format::f16) return narrowed<5, 10>(value, 65504);
  if (format == Format::bf16) return narrowed<8, 7>(value, 0x1.fep127f);
  return format == Format::e4m3 ? narrowed<4, 3>(value, 448) : narrowed<5, 2>(value, 57344);
}

template <typename Code, int N>
Codes<N> read_codes(const Elements& from, std::int64_t at, int left) {
  const Code* first = static_cast<const Code*>(from.data) + at;
  Codes<N> codes(0);
  if (from.wide) {
    if (left > 0)
      codes = reinterpret_cast<const sycl::vec<Code, N>*>(first)->template convert<std::uint16_t>();
  } else {
    HEXINFER_UNROLL
    for (int i = 0; i < N; ++i)
      if (i < left) codes[i] = first[i];
  }
  return codes;
}

template <typename Code, int N>
void write_codes(const Elements& to, std::int64_t at, int left, Codes<N> codes) {
  Code* first = static_cast<Code*>(to.data) + at;
  if (to.wide) {
    if (left > 0) *reinterpret_cast<sycl::vec<Code, N>*>(first) = codes.template convert<Code>();
  } else {
    HEXINFER_UNROLL
    for (int i = 0; i < N; ++i)
      if (i < left) first[i] = Code(codes[i]);
  }
}

template <int N, typename Decode>
Floats<N> decoded(Codes<N> codes, Decode decode) {
  Floats<N> values;
  HEXINFER_UNROLL
  for (int i = 0; i < N; ++i) values[i] = decode(codes[i]);
  return values;
}

// N elements from `at`, where the head has `left` more. Those past its end are 0, and not read.
template <int N>
Floats<N> load(const Elements& from, std::int64_t at, int left) {
  if (is_fp8(from.format)) {
    const Codes<N> codes = read_codes<std::uint8_t, N>(from, at, left);
    if (from.format == Format::e4m3) return decoded(codes, [](unsigned c) { return from_e4m3(c); });
    return decoded(codes, [](unsigned c) { return from_f16(c << 8); });
  }
  const Codes<N> codes = read_codes<std::uint16_t, N>(from, at, left);
  if (from.format == Format::f16) return decoded(codes, [](unsigned c) { return from_f16(c); });
  return decoded(codes, [](unsigned c) { return sycl::bit_cast<float>(c << 16); });
}

template <int N>
void store(const Elements& to, std::int64_t at, int left, Floats<N> values) {
  Codes<N> codes;
  HEXINFER_UNROLL
  for (int i = 0; i < N; ++i) codes[i] = std::uint16_t(encoded(to.format, values[i]));
  if (is_fp8(to.format))
    write_codes<std::uint8_t>(to, at, left, codes);
  else
    write_codes<std::uint16_t>(to, at, left, codes);
}

}  // namespace hexinfer::xpu

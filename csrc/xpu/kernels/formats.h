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

// Four floats are the widest load from local memory.
constexpr int kQuad = 4;
using Quad = sycl::vec<float, kQuad>;

template <typename T>
constexpr T pieces(T size, T piece) {
  return (size + piece - 1) / piece;
}

inline bool is_fp8(Format format) { return format == Format::e4m3 || format == Format::e5m2; }

inline float from_f16(unsigned code) { return sycl::bit_cast<sycl::half>(std::uint16_t(code)); }

inline float from_bf16(unsigned code) { return sycl::bit_cast<float>(code << 16); }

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

inline std::uint8_t* address_of(const Elements& in, std::int64_t at) {
  return static_cast<std::uint8_t*>(in.data) + (at << !is_fp8(in.format));
}

// N elements from `at`, where the head has `left` more. Those past its end are 0, and not read.
// They stay as they were stored until a quad is asked for, which takes the fewest registers.
template <int N>
class Loaded {
 public:
  Loaded(const Elements& from, std::int64_t at, int left) : format_(from.format) {
    const std::uint8_t* first = address_of(from, at);
    if (!from.wide) {
      // The bytes shift in through a rolled loop. Unrolled, it would keep an address for each.
      HEXINFER_ROLLED
      for (int i = (sycl::clamp(left, 0, N) << !is_fp8(format_)) - 1; i >= 0; --i) {
        HEXINFER_UNROLL
        for (int j = N / 2 - 1; j > 0; --j) words_[j] = words_[j] << 8 | words_[j - 1] >> 24;
        words_[0] = words_[0] << 8 | first[i];
      }
    } else if (left > 0 && is_fp8(format_)) {
      read<N / 4>(first);
    } else if (left > 0) {
      read<N / 2>(first);
    }
  }

  Quad operator()(int quad) const {
    const auto byte = [&](int i) { return words_[quad] >> 8 * i & 0xff; };
    const auto pair = [&](int i) { return words_[2 * quad + i / 2] >> 16 * (i % 2) & 0xffff; };
    const auto each = [](auto at) { return Quad(at(0), at(1), at(2), at(3)); };
    if (format_ == Format::f16) return each([&](int i) { return from_f16(pair(i)); });
    if (format_ == Format::bf16) return each([&](int i) { return from_bf16(pair(i)); });
    if (format_ == Format::e4m3) return each([&](int i) { return from_e4m3(byte(i)); });
    return each([&](int i) { return from_f16(byte(i) << 8); });
  }

 private:
  template <int kWords>
  void read(const std::uint8_t* first) {
    const auto words = *reinterpret_cast<const sycl::vec<unsigned, kWords>*>(first);
    HEXINFER_UNROLL
    for (int i = 0; i < kWords; ++i) words_[i] = words[i];
  }

  Format format_;
  unsigned words_[N / 2] = {};
};

// Writes those of the 4 that lie within the `left` elements that the head has from `at`.
inline void store(const Elements& to, std::int64_t at, int left, Quad values) {
  const int size = is_fp8(to.format) ? 1 : 2;
  std::uint64_t codes = 0;
  HEXINFER_UNROLL
  for (int i = 0; i < kQuad; ++i)
    codes |= std::uint64_t(encoded(to.format, values[i])) << 8 * size * i;
  std::uint8_t* first = address_of(to, at);
  if (!to.wide) {
    HEXINFER_ROLLED
    for (int i = 0; i < sycl::clamp(left, 0, kQuad) * size; ++i, codes >>= 8)
      first[i] = std::uint8_t(codes);
  } else if (left > 0 && size == 1) {
    *reinterpret_cast<std::uint32_t*>(first) = std::uint32_t(codes);
  } else if (left > 0) {
    *reinterpret_cast<std::uint64_t*>(first) = codes;
  }
}

// Activations are never fp8, and saying so leaves half of the code out.
inline Elements sixteen_bit(const Activations& rows) {
  return {rows.data, rows.format == Format::f16 ? Format::f16 : Format::bf16, rows.wide};
}

inline Quad load(const Activations& from, std::int64_t at, int left) {
  return Loaded<kQuad>(sixteen_bit(from), at, left)(0);
}

inline void store(const Activations& to, std::int64_t at, int left, Quad values) {
  store(sixteen_bit(to), at, left, values);
}

}  // namespace hexinfer::xpu

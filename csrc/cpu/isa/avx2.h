// AVX2 with FMA and F16C, and AVX-VNNI where it is compiled for. portable.h defines each operation.
#pragma once

#include "isa/x86.h"

namespace hexinfer {
namespace {

struct FP32Vec16 {
  __m256 low, high;

  static FP32Vec16 all(float value) { return {_mm256_set1_ps(value), _mm256_set1_ps(value)}; }
  static FP32Vec16 load(const float* p) { return {_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
  static FP32Vec16 load(const Half* p) {
    return {_mm256_cvtph_ps(load128(p)), _mm256_cvtph_ps(load128(p + 8))};
  }
  static FP32Vec16 load(const BFloat* p) {
    const auto widen = [](const BFloat* eight) {
      return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load128(eight)), 16));
    };
    return {widen(p), widen(p + 8)};
  }
  static FP32Vec16 load(const std::int8_t* p) {
    return {_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load64(p))),
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load64(p + 8)))};
  }
  static FP32Vec16 load(const std::uint8_t* p) {
    return {_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(load64(p))),
            _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(load64(p + 8)))};
  }
  static FP32Vec16 load(const std::int32_t* p) {
    return {_mm256_cvtepi32_ps(load256(p)), _mm256_cvtepi32_ps(load256(p + 8))};
  }

  void store(float* p) const {
    _mm256_storeu_ps(p, low);
    _mm256_storeu_ps(p + 8, high);
  }
  float first() const { return _mm256_cvtss_f32(low); }

  template <int Distance>
  FP32Vec16 swapped() const {
    if constexpr (Distance == 8) return {high, low};
    if constexpr (Distance == 4)
      return {_mm256_permute2f128_ps(low, low, 1), _mm256_permute2f128_ps(high, high, 1)};
    constexpr int order = Distance == 2 ? 0b01001110 : 0b10110001;
    return {_mm256_permute_ps(low, order), _mm256_permute_ps(high, order)};
  }

  FP32Vec16 low_bits_as_exponent() const {
    return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(low), 23)),
            _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(high), 23))};
  }
};

#define HEXINFER_HALVES(name, intrinsic)                                   \
  HEXINFER_INLINE FP32Vec16 name(const FP32Vec16& a, const FP32Vec16& b) { \
    return {intrinsic(a.low, b.low), intrinsic(a.high, b.high)};           \
  }
HEXINFER_HALVES(operator+, _mm256_add_ps)
HEXINFER_HALVES(operator-, _mm256_sub_ps)
HEXINFER_HALVES(operator*, _mm256_mul_ps)
HEXINFER_HALVES(operator/, _mm256_div_ps)
HEXINFER_HALVES(min, _mm256_min_ps)
HEXINFER_HALVES(max, _mm256_max_ps)
#undef HEXINFER_HALVES

HEXINFER_INLINE FP32Vec16 abs(const FP32Vec16& a) {
  const __m256 sign = _mm256_set1_ps(-0.0f);
  return {_mm256_andnot_ps(sign, a.low), _mm256_andnot_ps(sign, a.high)};
}

HEXINFER_INLINE FP32Vec16 fma(const FP32Vec16& a, const FP32Vec16& b, const FP32Vec16& c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

HEXINFER_INLINE FP32Vec16 if_less(const FP32Vec16& a, const FP32Vec16& b, const FP32Vec16& yes,
                                  const FP32Vec16& no) {
  return {_mm256_blendv_ps(no.low, yes.low, _mm256_cmp_ps(a.low, b.low, _CMP_LT_OQ)),
          _mm256_blendv_ps(no.high, yes.high, _mm256_cmp_ps(a.high, b.high, _CMP_LT_OQ))};
}

HEXINFER_INLINE FP32Vec16 load(const E4M3* p) {
  const __m256i halves = e4m3_as_halves(p);
  const FP32Vec16 small = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                           _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
  return small * FP32Vec16::all(256);
}

// Lane i takes `bits` from bit i * Step on. A permute ignores all but the lowest three.
template <int Step>
HEXINFER_INLINE __m256i spread(std::uint32_t bits) {
  const __m256i shifts =
      _mm256_setr_epi32(0, Step, 2 * Step, 3 * Step, 4 * Step, 5 * Step, 6 * Step, 7 * Step);
  return _mm256_srlv_epi32(_mm256_set1_epi32(int(bits)), shifts);
}

HEXINFER_INLINE FP32Vec16 look_up(const float* table, std::uint64_t nibbles) {
  const FP32Vec16 entries = FP32Vec16::load(table);
  const auto eight = [&](std::uint32_t bits) {
    const __m256i index = spread<4>(bits);
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(entries.low, index),
                            _mm256_permutevar8x32_ps(entries.high, index),
                            _mm256_castsi256_ps(_mm256_slli_epi32(index, 28)));
  };
  return {eight(std::uint32_t(nibbles)), eight(std::uint32_t(nibbles >> 32))};
}

HEXINFER_INLINE FP32Vec16 look_up(const float* table, std::uint32_t pairs, std::uint16_t tops) {
  const auto eight = [&](std::uint32_t low, std::uint32_t top) {
    const __m256i index = _mm256_or_si256(_mm256_and_si256(spread<2>(low), _mm256_set1_epi32(3)),
                                          _mm256_slli_epi32(spread<1>(top), 2));
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), index);
  };
  return {eight(pairs, tops), eight(pairs >> 16, std::uint32_t{tops} >> 8)};
}

// One 8 x 8 quarter: half `from` of eight rows becomes half `to` of eight columns.
HEXINFER_INLINE void transpose_quarter(const FP32Vec16* rows, __m256 FP32Vec16::* from,
                                       FP32Vec16* columns, __m256 FP32Vec16::* to) {
  __m256 fours[8];
  HEXINFER_UNROLL
  for (int i = 0; i < 8; i += 4) {
    const __m256 a = _mm256_unpacklo_ps(rows[i].*from, rows[i + 1].*from);
    const __m256 b = _mm256_unpackhi_ps(rows[i].*from, rows[i + 1].*from);
    const __m256 c = _mm256_unpacklo_ps(rows[i + 2].*from, rows[i + 3].*from);
    const __m256 d = _mm256_unpackhi_ps(rows[i + 2].*from, rows[i + 3].*from);
    fours[i] = _mm256_shuffle_ps(a, c, 0x44);
    fours[i + 1] = _mm256_shuffle_ps(a, c, 0xee);
    fours[i + 2] = _mm256_shuffle_ps(b, d, 0x44);
    fours[i + 3] = _mm256_shuffle_ps(b, d, 0xee);
  }
  HEXINFER_UNROLL
  for (int i = 0; i < 4; ++i) {
    columns[i].*to = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
    columns[i + 4].*to = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
  }
}

HEXINFER_INLINE void transpose(FP32Vec16 (&rows)[kLanes]) {
  FP32Vec16 columns[kLanes];
  transpose_quarter(rows, &FP32Vec16::low, columns, &FP32Vec16::low);
  transpose_quarter(rows + 8, &FP32Vec16::low, columns, &FP32Vec16::high);
  transpose_quarter(rows, &FP32Vec16::high, columns + 8, &FP32Vec16::low);
  transpose_quarter(rows + 8, &FP32Vec16::high, columns + 8, &FP32Vec16::high);
  HEXINFER_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = columns[i];
}

struct INT8Vec16 : Bytes16 {
  explicit INT8Vec16(const FP32Vec16& whole) {
    const __m256i mixed =
        _mm256_packs_epi32(_mm256_cvtps_epi32(whole.low), _mm256_cvtps_epi32(whole.high));
    const __m256i words = _mm256_permute4x64_epi64(mixed, 0b11011000);
    bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  }
};

constexpr int kTileRows = 6;
constexpr int kAccumulators = 6;

// The sums are added in assembly because GCC otherwise reorders or copies them, and then spills.
#ifdef __AVXVNNI__
using Int8Input = std::uint8_t;
constexpr Index kInt8Group = 4;

HEXINFER_INLINE __m256i eight_channels(const std::int8_t* p) { return load256(p); }
HEXINFER_INLINE void multiply_add_two(__m256i* sums, __m256i input, const __m256i* weights) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums[0]) : "x"(input), "x"(weights[0]));
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums[1]) : "x"(input), "x"(weights[1]));
}
#else
// AVX2's own 8-bit product saturates, so both sides are widened to 16 bits.
using Int8Input = std::int16_t;
constexpr Index kInt8Group = 2;

HEXINFER_INLINE __m256i eight_channels(const std::int8_t* p) {
  return _mm256_cvtepi8_epi16(load128(p));
}
// Zen 3 spreads these over its pipes better when both products come before both sums.
HEXINFER_INLINE void multiply_add_two(__m256i* sums, __m256i input, const __m256i* weights) {
  __m256i product;
  asm("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
      : "+&x"(sums[0]), "+&x"(sums[1]), "=&x"(product), "+&x"(input)
      : "x"(weights[0]), "x"(weights[1]));
}
#endif

// Adds the products of the inputs from `begin` to `end`, in Vectors x 8 channels from `first` on.
template <int Rows, int Vectors>
HEXINFER_INLINE void int8_pass(const Int8Input* rows, Index stride, const std::int8_t* panel,
                               Index begin, Index end, Index first, std::int32_t* sums,
                               Prefetcher& ahead) {
  const auto place = [&](int i) { return sums + i / Vectors * kPanel + first + 8 * (i % Vectors); };
  __m256i totals[Rows][Vectors];
  HEXINFER_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) totals[i / Vectors][i % Vectors] = load256(place(i));
  for (Index chunk = begin; chunk < end; chunk += kLanes) {
    ahead.advance();
    HEXINFER_UNROLL
    for (Index step = 0; step < kLanes; step += kInt8Group) {
      const Index k = chunk + step;
      __m256i weights[Vectors];
      HEXINFER_UNROLL
      for (int v = 0; v < Vectors; ++v)
        weights[v] = eight_channels(panel + k * kPanel + (first + 8 * v) * kInt8Group);
      HEXINFER_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const __m256i input = _mm256_set1_epi32(load32(rows + row * stride + k));
        HEXINFER_UNROLL
        for (int v = 0; v < Vectors; v += 2) multiply_add_two(totals[row] + v, input, weights + v);
      }
    }
  }
  HEXINFER_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i)
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(place(i)), totals[i / Vectors][i % Vectors]);
}

// Their 4 KiB of a panel stay in the first-level cache from one pass to the next.
constexpr Index kPassInputs = 128;

// 6 rows x 16 channels fill 12 of the 16 registers, so a panel takes two passes. They take turns
// and share the prefetching, or memory would idle during the second. Up to two rows need only one.
template <int Rows>
void int8_tile(const Int8Input* rows, Index stride, const std::int8_t* panel, Index inputs,
               std::int32_t* sums, Prefetcher ahead) {
  __builtin_memset(sums, 0, Rows * kPanel * sizeof(std::int32_t));
  if constexpr (Rows <= 2) {
    int8_pass<Rows, 4>(rows, stride, panel, 0, inputs, 0, sums, ahead);
  } else {
    const Index lines = ahead.lines;
    for (Index begin = 0; begin < inputs; begin += kPassInputs) {
      const Index end = least(inputs, begin + kPassInputs);
      HEXINFER_ROLLED
      for (Index pass = 0; pass < 2; ++pass) {
        ahead.lines = (lines + pass) / 2;
        int8_pass<Rows, 2>(rows, stride, panel, begin, end, pass * kPanel / 2, sums, ahead);
      }
    }
  }
}

}  // namespace
}  // namespace hexinfer

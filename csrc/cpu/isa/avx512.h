// AVX-512 (F, BW, DQ, VL), and VNNI where it is compiled for. portable.h defines each operation.
#pragma once

#include "isa/streams.h"
#include "isa/x86.h"

namespace hexinfer {
namespace {

struct FP32Vec16 {
  __m512 lanes;

  static FP32Vec16 all(float value) { return {_mm512_set1_ps(value)}; }
  static FP32Vec16 load(const float* p) { return {_mm512_loadu_ps(p)}; }
  static FP32Vec16 load(const Half* p) { return {_mm512_cvtph_ps(load256(p))}; }
  static FP32Vec16 load(const BFloat* p) {
    return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load256(p)), 16))};
  }
  static FP32Vec16 load(const std::int8_t* p) {
    return {_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load128(p)))};
  }
  static FP32Vec16 load(const std::uint8_t* p) {
    return {_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(load128(p)))};
  }
  static FP32Vec16 load(const std::int32_t* p) {
    return {_mm512_cvtepi32_ps(_mm512_loadu_si512(p))};
  }

  void store(float* p) const { _mm512_storeu_ps(p, lanes); }
  float first() const { return _mm512_cvtss_f32(lanes); }

  template <int Distance>
  FP32Vec16 swapped() const {
    constexpr int order = Distance == 2 || Distance == 8 ? 0b01001110 : 0b10110001;
    if constexpr (Distance >= 4) return {_mm512_shuffle_f32x4(lanes, lanes, order)};
    return {_mm512_permute_ps(lanes, order)};
  }

  FP32Vec16 low_bits_as_exponent() const {
    return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(lanes), 23))};
  }
};

using Vec = const FP32Vec16&;
HEXINFER_INLINE FP32Vec16 operator+(Vec a, Vec b) { return {_mm512_add_ps(a.lanes, b.lanes)}; }
HEXINFER_INLINE FP32Vec16 operator-(Vec a, Vec b) { return {_mm512_sub_ps(a.lanes, b.lanes)}; }
HEXINFER_INLINE FP32Vec16 operator*(Vec a, Vec b) { return {_mm512_mul_ps(a.lanes, b.lanes)}; }
HEXINFER_INLINE FP32Vec16 operator/(Vec a, Vec b) { return {_mm512_div_ps(a.lanes, b.lanes)}; }
HEXINFER_INLINE FP32Vec16 min(Vec a, Vec b) { return {_mm512_min_ps(a.lanes, b.lanes)}; }
HEXINFER_INLINE FP32Vec16 max(Vec a, Vec b) { return {_mm512_max_ps(a.lanes, b.lanes)}; }
HEXINFER_INLINE FP32Vec16 abs(Vec a) { return {_mm512_abs_ps(a.lanes)}; }
HEXINFER_INLINE FP32Vec16 fma(Vec a, Vec b, Vec c) {
  return {_mm512_fmadd_ps(a.lanes, b.lanes, c.lanes)};
}
HEXINFER_INLINE FP32Vec16 if_less(Vec a, Vec b, Vec yes, Vec no) {
  return {
      _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.lanes, b.lanes, _CMP_LT_OQ), no.lanes, yes.lanes)};
}

HEXINFER_INLINE FP32Vec16 load(const E4M3* p) {
  return FP32Vec16{_mm512_cvtph_ps(e4m3_as_halves(p))} * FP32Vec16::all(256);
}

// Lane i takes `bits` from bit i * Step on, modulo 32.
template <int Step>
HEXINFER_INLINE __m512i spread(__m512i bits) {
  const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  return _mm512_rorv_epi32(bits, _mm512_mullo_epi32(lanes, _mm512_set1_epi32(Step)));
}

HEXINFER_INLINE FP32Vec16 look_up(const float* table, std::uint64_t nibbles) {
  const __m512i halves =
      _mm512_mask_set1_epi32(_mm512_set1_epi32(int(nibbles)), 0xff00, int(nibbles >> 32));
  return {_mm512_permutexvar_ps(spread<4>(halves), _mm512_loadu_ps(table))};
}

HEXINFER_INLINE FP32Vec16 look_up(const float* table, std::uint32_t pairs, std::uint16_t tops) {
  const __m512i low =
      _mm512_and_si512(spread<2>(_mm512_set1_epi32(int(pairs))), _mm512_set1_epi32(3));
  const __m512i index = _mm512_mask_or_epi32(low, tops, low, _mm512_set1_epi32(4));
  return {_mm512_permutexvar_ps(index, _mm512_loadu_ps(table))};
}

// 4 x 4 blocks are transposed within each 128 bits, and then the blocks change places.
HEXINFER_INLINE void transpose(FP32Vec16 (&rows)[kLanes]) {
  __m512 blocks[kLanes];
  HEXINFER_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const __m512 a = _mm512_unpacklo_ps(rows[i].lanes, rows[i + 1].lanes);
    const __m512 b = _mm512_unpackhi_ps(rows[i].lanes, rows[i + 1].lanes);
    const __m512 c = _mm512_unpacklo_ps(rows[i + 2].lanes, rows[i + 3].lanes);
    const __m512 d = _mm512_unpackhi_ps(rows[i + 2].lanes, rows[i + 3].lanes);
    blocks[i] = _mm512_shuffle_ps(a, c, 0x44);
    blocks[i + 1] = _mm512_shuffle_ps(a, c, 0xee);
    blocks[i + 2] = _mm512_shuffle_ps(b, d, 0x44);
    blocks[i + 3] = _mm512_shuffle_ps(b, d, 0xee);
  }
  HEXINFER_UNROLL
  for (int i = 0; i < 4; ++i) {
    const __m512 a = _mm512_shuffle_f32x4(blocks[i], blocks[i + 4], 0x88);
    const __m512 b = _mm512_shuffle_f32x4(blocks[i], blocks[i + 4], 0xdd);
    const __m512 c = _mm512_shuffle_f32x4(blocks[i + 8], blocks[i + 12], 0x88);
    const __m512 d = _mm512_shuffle_f32x4(blocks[i + 8], blocks[i + 12], 0xdd);
    rows[i].lanes = _mm512_shuffle_f32x4(a, c, 0x88);
    rows[i + 4].lanes = _mm512_shuffle_f32x4(b, d, 0x88);
    rows[i + 8].lanes = _mm512_shuffle_f32x4(a, c, 0xdd);
    rows[i + 12].lanes = _mm512_shuffle_f32x4(b, d, 0xdd);
  }
}

struct INT8Vec16 : Bytes16 {
  explicit INT8Vec16(const FP32Vec16& whole) {
    bytes = _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(whole.lanes));
  }
};

constexpr int kTileRows = 8;
constexpr int kAccumulators = 24;

// In assembly because GCC otherwise copies each sum to another register and back.
#ifdef __AVX512VNNI__
using Int8Input = std::uint8_t;
constexpr Index kInt8Group = 4;

HEXINFER_INLINE __m512i sixteen_channels(const std::int8_t* p) { return _mm512_loadu_si512(p); }
HEXINFER_INLINE void multiply_add(__m512i& sum, __m512i input, __m512i weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(input), "v"(weights));
}
#else
// The 8-bit product saturates, as on AVX2, so both sides are widened to 16 bits.
using Int8Input = std::int16_t;
constexpr Index kInt8Group = 2;

HEXINFER_INLINE __m512i sixteen_channels(const std::int8_t* p) {
  return _mm512_cvtepi8_epi16(load256(p));
}
HEXINFER_INLINE void multiply_add(__m512i& sum, __m512i input, __m512i weights) {
  __m512i product;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
      : "+v"(sum), "=&v"(product)
      : "v"(input), "v"(weights));
}
#endif

// 8 rows x 32 channels: 10 loads feed 16 products, and a batch of 16 is two whole tiles.
template <int Rows>
void int8_tile(const Int8Input* rows, Index stride, const std::int8_t* panel, Index inputs,
               std::int32_t* sums, Prefetcher ahead) {
  __m512i low[Rows], high[Rows];
  HEXINFER_UNROLL
  for (int row = 0; row < Rows; ++row) low[row] = high[row] = _mm512_setzero_si512();
  for_each_chunk(panel, inputs, ahead, [&](Index chunk) __attribute__((always_inline)) {
    HEXINFER_UNROLL
    for (Index step = 0; step < kLanes; step += kInt8Group) {
      const Index k = chunk + step;
      const __m512i low_weights = sixteen_channels(panel + k * kPanel);
      const __m512i high_weights = sixteen_channels(panel + k * kPanel + kLanes * kInt8Group);
      HEXINFER_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const __m512i input = _mm512_set1_epi32(load32(rows + row * stride + k));
        multiply_add(low[row], input, low_weights);
        multiply_add(high[row], input, high_weights);
      }
    }
  });
  HEXINFER_UNROLL
  for (int row = 0; row < Rows; ++row) {
    _mm512_storeu_si512(sums + row * kPanel, low[row]);
    _mm512_storeu_si512(sums + row * kPanel + kLanes, high[row]);
  }
}

}  // namespace
}  // namespace hexinfer

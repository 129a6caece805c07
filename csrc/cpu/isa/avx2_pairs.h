// Int8 products with half the multiplies, for AVX2 without VNNI, by Winograd's inner product:
//   x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1
// The last two terms belong to the row and to the channel alone, so each is summed once. It takes
// as many instructions as `int8_tile`, but more ports can add than multiply. The sums are the same.
#pragma once

#include "isa/avx2.h"

#define HEXINFER_PAIRED_INT8

namespace hexinfer {
namespace {

constexpr int kPairedRows = 4;

HEXINFER_INLINE void multiply_add(__m256i& sum, __m256i a, __m256i b) {
  sum = _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
}

// Each input is paired with the one two after it.
inline std::int32_t row_terms(const Int8Input* row, Index inputs) {
  __m256i sums = _mm256_setzero_si256();
  for (Index k = 0; k < inputs; k += kLanes) {
    const __m256i values = load256(row + k);
    multiply_add(sums, values, _mm256_srli_epi64(values, 32));
  }
  const __m128i half =
      _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
  return _mm_cvtsi128_si32(_mm_add_epi32(half, _mm_unpackhi_epi64(half, half)));
}

inline void channel_terms(const std::int8_t* panel, Index inputs, std::int32_t* terms) {
  __m256i sums[kPanel / 8] = {};
  for (Index k = 0; k < inputs; k += 4) {
    HEXINFER_UNROLL
    for (int v = 0; v < kPanel / 8; ++v) {
      const std::int8_t* first = panel + k * kPanel + 16 * v;
      multiply_add(sums[v], eight_channels(first), eight_channels(first + 2 * kPanel));
    }
  }
  __builtin_memcpy(terms, sums, sizeof sums);
}

// One row's four inputs, through 16 channels. The last two sums overwrite the inputs, as no
// register is left.
HEXINFER_INLINE void multiply_pairs(__m256i (&totals)[2], const Int8Input* inputs,
                                    const __m256i (&w0)[2], const __m256i (&w1)[2]) {
  __m256i x0 = _mm256_set1_epi32(load32(inputs)), x1 = _mm256_set1_epi32(load32(inputs + 2)), a, b;
  asm("vpaddw %[low1], %[x0], %[a]\n\tvpaddw %[low0], %[x1], %[b]\n\t"
      "vpaddw %[high1], %[x0], %[x0]\n\tvpaddw %[high0], %[x1], %[x1]\n\t"
      "vpmaddwd %[a], %[b], %[b]\n\tvpmaddwd %[x0], %[x1], %[x1]\n\t"
      "vpaddd %[b], %[low], %[low]\n\tvpaddd %[x1], %[high], %[high]"
      : [low] "+x"(totals[0]), [high] "+x"(totals[1]), [x0] "+&x"(x0), [x1] "+&x"(x1), [a] "=&x"(a),
        [b] "=&x"(b)
      : [low0] "x"(w0[0]), [high0] "x"(w0[1]), [low1] "x"(w1[0]), [high1] "x"(w1[1]));
}

// Inlined, it would spill its sums.
template <int Rows>
__attribute__((noinline)) void paired_tile(const Int8Input* rows, Index stride,
                                           const RowScale* scales, const std::int8_t* panel,
                                           const std::int32_t* terms, Index inputs,
                                           std::int32_t* sums, Prefetcher ahead) {
  for (Index first = 0; first < kPanel; first += 16, ahead.lines = 0) {
    __m256i totals[Rows][2];
    HEXINFER_UNROLL
    for (int i = 0; i < 2 * Rows; ++i)
      totals[i / 2][i % 2] = _mm256_sub_epi32(_mm256_set1_epi32(-scales[i / 2].terms),
                                              load256(terms + first + 8 * (i % 2)));
    for (Index chunk = 0; chunk < inputs; chunk += kLanes) {
      ahead.advance();
      HEXINFER_UNROLL
      for (Index step = 0; step < kLanes; step += 4) {
        const Index k = chunk + step;
        const std::int8_t *at = panel + k * kPanel + 2 * first, *next = at + 2 * kPanel;
        const __m256i w0[] = {eight_channels(at), eight_channels(at + 16)};
        const __m256i w1[] = {eight_channels(next), eight_channels(next + 16)};
        HEXINFER_UNROLL
        for (int row = 0; row < Rows; ++row)
          multiply_pairs(totals[row], rows + row * stride + k, w0, w1);
      }
    }
    HEXINFER_UNROLL
    for (int i = 0; i < 2 * Rows; ++i) {
      std::int32_t* place = sums + i / 2 * kPanel + first + 8 * (i % 2);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(place), totals[i / 2][i % 2]);
    }
  }
}

}  // namespace
}  // namespace hexinfer

// What the x86 ISAs share.
#pragma once

// GCC 12 warns about the placeholders inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "kernels/scalar.h"

// For kernels/attention/direct.h, which is long to compile and has been timed only here.
#define HEXINFER_DIRECT_ATTENTION

namespace hexinfer {
namespace {

HEXINFER_INLINE __m128i load128(const void* p) {
  return _mm_loadu_si128(static_cast<const __m128i*>(p));
}

HEXINFER_INLINE __m256i load256(const void* p) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(p));
}

HEXINFER_INLINE std::int32_t load32(const void* p) {
  std::int32_t word;
  __builtin_memcpy(&word, p, sizeof word);
  return word;
}

// As float16, they are 1/256 of their values.
HEXINFER_INLINE __m256i e4m3_as_halves(const E4M3* p) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load128(p)), 7);
  return _mm256_and_si256(shifted, _mm256_set1_epi16(~0x4000));
}

HEXINFER_INLINE __m128i load64(const void* p) {
  return _mm_loadl_epi64(static_cast<const __m128i*>(p));
}

struct Bytes16 {
  __m128i bytes;

  void store(std::int8_t* p) const { _mm_storeu_si128(reinterpret_cast<__m128i*>(p), bytes); }
  void store(std::uint8_t* p) const {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm_xor_si128(bytes, _mm_set1_epi8(-128)));
  }
  void store(std::int16_t* p) const {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm256_cvtepi8_epi16(bytes));
  }
};

}  // namespace
}  // namespace hexinfer

// AVX-512 VNNI, and AMX's tile instructions for kernels/matrix_*.h and groups/matrix.h.
//
// They are in assembly because GCC's intrinsics do not tell it which memory a tile load reads.
#pragma once

#include "isa/avx512.h"
#include "isa/tile_config.h"

#define HEXINFER_MATRIX_UNIT

namespace hexinfer {
namespace {

// Also zeroes every tile.
HEXINFER_INLINE void configure_tiles(const TileConfig& config) {
  asm volatile("ldtilecfg %0" : : "m"(config));
}

HEXINFER_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
HEXINFER_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
HEXINFER_INLINE void load_tile(const void* first_row, Index stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
               :
               : "r"(first_row), "r"(stride), "i"(Tile)
               : "memory");
}

// The same, for rows that should not push others out of L1.
template <int Tile>
HEXINFER_INLINE void stream_tile(const void* first_row, Index stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2"
               :
               : "r"(first_row), "r"(stride), "i"(Tile)
               : "memory");
}

template <int Tile>
HEXINFER_INLINE void store_tile(void* first_row, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
               :
               : "r"(first_row), "r"(stride), "i"(Tile)
               : "memory");
}

// int32 Sums[M][N] += uint8 Inputs[M][K] x int8 Weights[K / 4][N][4], never saturating.
template <int Sums, int Inputs, int Weights>
HEXINFER_INLINE void multiply_tiles() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
}

// The same, with int8 Inputs and uint8 Weights.
template <int Sums, int Inputs, int Weights>
HEXINFER_INLINE void multiply_unsigned_weights() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
}

// float Sums[M][N] += bfloat16 Inputs[M][K] x bfloat16 Weights[K / 2][N][2]. Subnormals count as 0.
template <int Sums, int Inputs, int Weights>
HEXINFER_INLINE void multiply_bfloats() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
}

// Rounds to nearest even, and subnormals to 0.
HEXINFER_INLINE void store_bfloats(Vec low, Vec high, BFloat* out) {
  __m512i both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(low.lanes), "v"(high.lanes));
  _mm512_storeu_si512(out, both);
}

// Lane i has the bits of even[i] and odd[i], side by side.
HEXINFER_INLINE FP32Vec16 pair_up(const BFloat* even, const BFloat* odd) {
  const __m512i low = _mm512_cvtepu16_epi32(load256(even));
  return {_mm512_castsi512_ps(low | _mm512_castps_si512(FP32Vec16::load(odd).lanes))};
}

}  // namespace
}  // namespace hexinfer

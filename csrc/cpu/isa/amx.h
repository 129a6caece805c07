// AVX-512 VNNI, and AMX's tile instructions for matrix_linear.h and groups/matrix.h.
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

}  // namespace
}  // namespace hexinfer

// An ISA for tests: isa/amx.h's instructions as Intel's manual defines them, over the portable
// vector types, so that the matrix kernels run on any processor. It aborts where AMX faults.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "isa/portable_types.h"
#include "isa/tile_config.h"

#define HEXINFER_MATRIX_UNIT

namespace hexinfer {
namespace {

constexpr int kTileRows = 4;
constexpr int kAccumulators = 4;

// VNNI's formats, which are AMX's too.
using Int8Input = std::uint8_t;
constexpr Index kInt8Group = 4;

template <int Rows>
void int8_tile(const Int8Input* rows, Index stride, const std::int8_t* panel, Index inputs,
               std::int32_t* sums, Prefetcher) {
  for (Index i = 0; i < Rows * kPanel; ++i) {
    const Int8Input* row = rows + i / kPanel * stride;
    const std::int8_t* channel = panel + i % kPanel * kInt8Group;
    sums[i] = 0;
    for (Index k = 0; k < inputs; ++k)
      sums[i] += row[k] * channel[k / kInt8Group * kInt8Group * kPanel + k % kInt8Group];
  }
}

constexpr int kTileCount = 8;

struct TileState {
  TileConfig config = {.palette = 0};
  std::uint8_t bytes[kTileCount][kTileHeight][kTileRowBytes] = {};
};

thread_local TileState tiles;

inline void fault_unless(bool condition, const char* cause) {
  if (condition) return;
  std::fprintf(stderr, "AMX would fault: %s.\n", cause);
  std::abort();
}

struct TileShape {
  Index rows, row_bytes;
};

inline TileShape shape_of(int tile) {
  fault_unless(tiles.config.palette == 1, "the tiles are not configured");
  fault_unless(tile < kTileCount && tiles.config.rows[tile] > 0, "a tile is not in use");
  fault_unless(tiles.config.row_bytes[tile] % 4 == 0, "a tile's rows are not whole words");
  return {tiles.config.rows[tile], tiles.config.row_bytes[tile]};
}

inline void configure_tiles(const TileConfig& config) {
  fault_unless(config.palette == 1 && config.start_row == 0, "a wrong palette or start row");
  for (const std::uint8_t byte : config.reserved) fault_unless(byte == 0, "a reserved byte is set");
  for (int tile = 0; tile < 16; ++tile) {
    const Index rows = config.rows[tile], row_bytes = config.row_bytes[tile];
    fault_unless(rows <= (tile < kTileCount ? kTileHeight : 0) && row_bytes <= kTileRowBytes,
                 "a tile is too large");
    fault_unless((rows == 0) == (row_bytes == 0), "a tile has only rows or only bytes");
  }
  tiles = {.config = config};
}

inline void release_tiles() { tiles = {}; }

template <int Tile>
__attribute__((noinline)) void zero_tile() {
  shape_of(Tile);
  __builtin_memset(tiles.bytes[Tile], 0, sizeof tiles.bytes[Tile]);
}

template <int Tile>
__attribute__((noinline)) void load_tile(const void* first_row, Index stride) {
  const TileShape shape = shape_of(Tile);
  zero_tile<Tile>();
  for (Index row = 0; row < shape.rows; ++row)
    __builtin_memcpy(tiles.bytes[Tile][row], static_cast<const char*>(first_row) + row * stride,
                     std::size_t(shape.row_bytes));
}

template <int Tile>
void stream_tile(const void* first_row, Index stride) {
  load_tile<Tile>(first_row, stride);
}

template <int Tile>
__attribute__((noinline)) void store_tile(void* first_row, Index stride) {
  const TileShape shape = shape_of(Tile);
  for (Index row = 0; row < shape.rows; ++row)
    __builtin_memcpy(static_cast<char*>(first_row) + row * stride, tiles.bytes[Tile][row],
                     std::size_t(shape.row_bytes));
}

template <int Sums, int Inputs, int Weights>
void check_product() {
  static_assert(Sums != Inputs && Sums != Weights && Inputs != Weights);
  const TileShape sums = shape_of(Sums), inputs = shape_of(Inputs), weights = shape_of(Weights);
  fault_unless(sums.rows == inputs.rows && sums.row_bytes == weights.row_bytes &&
                   inputs.row_bytes == 4 * weights.rows,
               "the shapes of a product do not match");
}

// It touches only the registers, and checking that would take most of the tests' time.
template <int Sums, int Inputs, int Weights, typename Input = std::uint8_t,
          typename Weight = std::int8_t>
__attribute__((noinline, no_sanitize("address", "undefined"))) void multiply_tiles() {
  check_product<Sums, Inputs, Weights>();
  const TileShape sums = shape_of(Sums), inputs = shape_of(Inputs);
  auto& bytes = tiles.bytes;
  for (Index row = 0; row < sums.rows; ++row) {
    for (Index word = 0; word < sums.row_bytes; word += 4) {
      std::uint32_t sum;
      __builtin_memcpy(&sum, &bytes[Sums][row][word], sizeof sum);
      for (Index k = 0; k < inputs.row_bytes; ++k)
        sum += std::uint32_t(Input(bytes[Inputs][row][k]) *
                             Weight(bytes[Weights][k >> 2][word + (k & 3)]));
      __builtin_memcpy(&bytes[Sums][row][word], &sum, sizeof sum);
    }
  }
}

template <int Sums, int Inputs, int Weights>
void multiply_unsigned_weights() {
  multiply_tiles<Sums, Inputs, Weights, std::int8_t, std::uint8_t>();
}

// A row of a tile. The compiler's own vectors stay quick in a build that is hardly optimised.
using Words = std::uint32_t __attribute__((vector_size(kTileRowBytes), may_alias, aligned(1)));
using Floats = float __attribute__((vector_size(kTileRowBytes)));

#define HEXINFER_FLUSHED(x) Floats(Words(x) & (Words((Words(x) & 0x7f800000) != 0) | 1u << 31))

// Even and odd inputs are summed apart, from 0, and then added to each other and to the tile. The
// processor fuses each multiply with its addition, which is the same unless it leaves the range.
template <int Sums, int Inputs, int Weights>
__attribute__((noinline, no_sanitize("address", "undefined"))) void multiply_bfloats() {
  check_product<Sums, Inputs, Weights>();
  const Index rows = shape_of(Sums).rows, pairs = shape_of(Weights).rows;
  auto* registers = reinterpret_cast<Words(*)[kTileHeight]>(tiles.bytes);
  for (Index row = 0; row < rows; ++row) {
    Floats even = {}, odd = {};
    for (Index k = 0; k < pairs; ++k) {
      const Words input = Words{} + registers[Inputs][row][k], weights = registers[Weights][k];
      even += HEXINFER_FLUSHED(input << 16) * HEXINFER_FLUSHED(weights << 16);
      odd += HEXINFER_FLUSHED(input & 0xffff0000) * HEXINFER_FLUSHED(weights & 0xffff0000);
      even = HEXINFER_FLUSHED(even), odd = HEXINFER_FLUSHED(odd);
    }
    const Floats sum = HEXINFER_FLUSHED(registers[Sums][row]) + HEXINFER_FLUSHED(even + odd);
    registers[Sums][row] = Words(HEXINFER_FLUSHED(sum));
  }
}

#undef HEXINFER_FLUSHED

inline void store_bfloats(const FP32Vec16& low, const FP32Vec16& high, BFloat* out) {
  std::uint16_t rounded[2 * kLanes];
  for (Index i = 0; i < 2 * kLanes; ++i) {
    const auto bits = bits_as<std::uint32_t>((i < kLanes ? low : high).lanes[i % kLanes]);
    const std::uint32_t size = bits & 0x7fffffff;
    const std::uint32_t kept = size < 0x800000     ? bits & 1u << 31
                               : size > 0x7f800000 ? bits | 1 << 22
                                                   : bits + 0x7fff + (bits >> 16 & 1);
    rounded[i] = std::uint16_t(kept >> 16);
  }
  __builtin_memcpy(out, rounded, sizeof rounded);
}

inline FP32Vec16 pair_up(const BFloat* even, const BFloat* odd) {
  return FP32Vec16::of(
      [&](int i) { return bits_as<float>(std::uint32_t(even[i]) | std::uint32_t(odd[i]) << 16); });
}

}  // namespace
}  // namespace hexinfer

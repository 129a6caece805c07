// A matrix unit's micro-kernel: a strip of rows x one panel, in int8 or bfloat16.
//
// A strip of 32 rows x 32 channels is 2 x 2 tiles of sums. A step takes it through 64 bytes of
// inputs with four tile loads and four products, which is the best that eight tile registers allow.
// Either type's panel is [inputs' bytes / 4][32][4], so half its width is a weight tile as it lies.
#pragma once

#include "kernels/math.h"

namespace hexinfer {
namespace {

constexpr Index kStripRows = 2 * kTileHeight;
constexpr Index kStepBytes = kTileRowBytes * kPanel;
static_assert(Int8Input(-1) == 255 && kInt8Group == 4 && kPanel == 2 * kLanes);

enum TileRegister {
  kTopLeft,
  kTopRight,
  kBottomLeft,
  kBottomRight,
  kTopInputs,
  kBottomInputs,
  kLeftWeights,
  kRightWeights,
};

// Tiles are exactly as high as the strip, so that no row past the last is read.
constexpr TileConfig strip_config(Index rows) {
  const Index top = least(rows, kTileHeight), bottom = rows - top;
  const Index heights[] = {top, top, bottom, bottom, top, bottom, kTileHeight, kTileHeight};
  TileConfig config;
  for (int tile = kTopLeft; tile <= kRightWeights; ++tile) {
    config.rows[tile] = std::uint8_t(heights[tile]);
    config.row_bytes[tile] = heights[tile] ? kTileRowBytes : 0;
  }
  return config;
}

inline void configure_strip(Index rows) {
  static constexpr struct Configs {
    TileConfig of[kStripRows];
    constexpr Configs() {
      for (Index i = 0; i < kStripRows; ++i) of[i] = strip_config(i + 1);
    }
  } configs;
  configure_tiles(configs.of[rows - 1]);
}

// To bfloat16, with zeros to the end of a tile's row. `out` may be `row`.
inline void round_row(const float* row, Index count, void* out) {
  for (Index i = 0; i < count; i += 2 * kLanes)
    store_bfloats(load(row + i, count - i), load(row + i + kLanes, count - i - kLanes),
                  static_cast<BFloat*>(out) + i);
}

HEXINFER_INLINE void zero_strip(bool tall) {
  zero_tile<kTopLeft>(), zero_tile<kTopRight>();
  if (tall) zero_tile<kBottomLeft>(), zero_tile<kBottomRight>();
}

// What should stay in L1, since it is read again sooner. The other operand is streamed.
enum class Kept { rows, panel };

template <int Tile, bool Keep>
HEXINFER_INLINE void load_operand(const void* first_row, Index offset, Index stride) {
  const std::byte* first = static_cast<const std::byte*>(first_row) + offset;
  Keep ? load_tile<Tile>(first, stride) : stream_tile<Tile>(first, stride);
}

template <typename W, int Sums, int Inputs, int Weights>
HEXINFER_INLINE void multiply_operands() {
  if constexpr (sizeof(W) == 1)
    multiply_tiles<Sums, Inputs, Weights>();
  else
    multiply_bfloats<Sums, Inputs, Weights>();
}

// Tile registers are not renamed, so they are loaded in the order that the last step freed them.
template <typename W, Kept Operand>
HEXINFER_INLINE void multiply_step(const void* rows, Index stride, const void* weights, bool tall) {
  constexpr bool keep_rows = Operand == Kept::rows;
  load_operand<kTopInputs, keep_rows>(rows, 0, stride);
  load_operand<kLeftWeights, !keep_rows>(weights, 0, 2 * kTileRowBytes);
  multiply_operands<W, kTopLeft, kTopInputs, kLeftWeights>();
  load_operand<kRightWeights, !keep_rows>(weights, kTileRowBytes, 2 * kTileRowBytes);
  multiply_operands<W, kTopRight, kTopInputs, kRightWeights>();
  if (!tall) return;
  load_operand<kBottomInputs, keep_rows>(rows, kTileHeight * stride, stride);
  multiply_operands<W, kBottomLeft, kBottomInputs, kLeftWeights>();
  multiply_operands<W, kBottomRight, kBottomInputs, kRightWeights>();
}

template <typename Sum>
HEXINFER_INLINE void store_strip(Sum* sums, Index stride, bool tall) {
  const Index bytes = stride * Index{sizeof(Sum)};
  store_tile<kTopLeft>(sums, bytes);
  store_tile<kTopRight>(sums + kLanes, bytes);
  if (!tall) return;
  store_tile<kBottomLeft>(sums + kTileHeight * stride, bytes);
  store_tile<kBottomRight>(sums + kTileHeight * stride + kLanes, bytes);
}

}  // namespace
}  // namespace hexinfer

// Strips of 16 rows times one chunk of a grouped panel, on a matrix unit.
//
// Every group has its own scales, so its sums leave the tiles, and scaling them takes as long as
// making them. So the groups pass through a pipeline: while one is multiplied, an earlier one is
// stored, and a yet earlier one is scaled. Half a panel's totals stay in registers meanwhile.
#pragma once

#include "kernels/groups/tiles.h"

namespace hexinfer {
namespace {

static_assert(kCodeRun == 4);

// Groups of 16 leave the tiles twice as often, and a few strips of them are quicker on the vectors.
constexpr Index least_matrix_rows(int group_inputs) {
  return group_inputs == kSlice ? kTileHeight : 4 * kTileHeight;
}

// Tiles are not renamed, so each kind has several that take turns.
constexpr int kSumTiles = 4, kFirstInputTile = 4, kFirstValueTile = 6;
// In groups, from a product to its store, and from that to its scaling.
constexpr int kLag = 2;

// It leaves the sums zero, and so does `multiply_half`.
template <int Inputs>
void configure_group_tiles() {
  static constexpr TileConfig config = [] {
    TileConfig made;
    for (int tile = 0; tile < kFirstValueTile + 2; ++tile) {
      made.rows[tile] = tile < kFirstValueTile ? kTileHeight : Inputs / kCodeRun;
      made.row_bytes[tile] = tile >= kSumTiles && tile < kFirstValueTile ? Inputs : kTileRowBytes;
    }
    return made;
  }();
  configure_tiles(config);
}

// For the 16 channels from `channel` on. It is one of the fetcher's passes, if there is one.
template <int Inputs, bool HasOffsets>
__attribute__((noinline)) void multiply_half(const ChunkRows strip, Index channel,
                                             const std::uint8_t* values, ChunkFetcher* ahead) {
  constexpr int kGroups = kChunk / Inputs;
  constexpr Index kStride = kInt8ChunkBytes<Inputs>;
  alignas(64) std::int32_t sums[kSumTiles][kTileHeight][kLanes];
  FP32Vec16 totals[kTileHeight];
  HEXINFER_UNROLL
  for (int row = 0; row < kTileHeight; ++row)
    totals[row] = load(strip.totals + row * kPanel + channel);

  unrolled<kGroups + 2 * kLag>([&](auto step) __attribute__((always_inline)) {
    constexpr int made = step.value, stored = made - kLag, scaled = stored - kLag;
    if constexpr (made < kGroups) {
      constexpr int inputs = kFirstInputTile + made % 2, weights = kFirstValueTile + made % 2;
      load_tile<inputs>(strip.rows + made * Inputs, kStride);
      load_tile<weights>(values + code_place(made * Inputs, channel), kLine);
      multiply_unsigned_weights<made % kSumTiles, inputs, weights>();
    }
    if constexpr (stored >= 0 && stored < kGroups) {
      store_tile<stored % kSumTiles>(sums[stored % kSumTiles], kTileRowBytes);
      zero_tile<stored % kSumTiles>();
    }
    if constexpr (scaled >= 0) {
      if (scaled * Inputs % kSlice == 0 && ahead) ahead->advance();
      const Index place = (Index{scaled} * Inputs >> strip.group_shift) * kPanel + channel;
      const FP32Vec16 scale = load(strip.scales.scales + place);
      const FP32Vec16 offset = HasOffsets ? load(strip.scales.offsets + place) : scale;
      HEXINFER_UNROLL
      for (int row = 0; row < kTileHeight; ++row) {
        const auto* records =
            reinterpret_cast<const InputGroup*>(strip.rows + row * kStride + kChunk);
        totals[row] = add_group<HasOffsets>(totals[row], load(sums[scaled % kSumTiles][row]),
                                            records[scaled], scale, offset);
      }
    }
  });
  HEXINFER_UNROLL
  for (int row = 0; row < kTileHeight; ++row)
    totals[row].store(strip.totals + row * kPanel + channel);
}

// For a whole chunk. The vectors take the rows that make no whole strip.
template <int Inputs>
void multiply_strips(ChunkRows at, Index rows, const Chunk& chunk) {
  // The tiles are set up and released for every panel: other libraries use them too.
  if (chunk.number == 0) configure_group_tiles<Inputs>();
  alignas(64) std::uint8_t values[kChunkSlices * kSliceCodes];
  // Unpacking and the first strip fetch the next chunk, so that the other strips need not count.
  ChunkFetcher ahead(chunk, 1 + kPanel / kLanes);
  unpack(chunk, &ahead, values);
  const auto multiply = at.has_offsets ? multiply_half<Inputs, true> : multiply_half<Inputs, false>;
  for (ChunkFetcher* first = &ahead; rows >= kTileHeight; rows -= kTileHeight, first = nullptr) {
    for (Index channel = 0; channel < kPanel; channel += kLanes)
      multiply(at, channel, values, first);
    at.rows += kTileHeight * kInt8ChunkBytes<Inputs>, at.totals += kTileHeight * kPanel;
  }
  multiply_tiles_of<kGroupRows, Inputs, 8>(at, rows, values, kChunkSlices, ahead);
  if (chunk.number + 1 == chunk.layout.slices / kChunkSlices) release_tiles();
}

}  // namespace
}  // namespace hexinfer

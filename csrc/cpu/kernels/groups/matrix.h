// Rows times one chunk of a grouped panel, on a matrix unit.
//
// Every group has its own scales, so its sums leave the tiles, and scaling them takes as long as
// making them. The two take turns, a batch of groups for a strip of 16 rows at a time: overlapped
// they are slower, as the vector units run at half their rate beside the tiles.
#pragma once

#include "kernels/groups/tiles.h"

namespace hexinfer {
namespace {

constexpr Index kLeastGroupMatrixRows = 13;
constexpr int kBatchGroups = 8;
static_assert(kCodeRun == 4 && kTileHeight <= kSpareRows);

// Tiles are not renamed, so each kind has several that take turns.
constexpr int kSumTiles = 4, kFirstInputTile = 4, kFirstValueTile = 6;

// It leaves the sums zero, and so does `sum_batch`.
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

// By group, and half of the panel.
using TileSums = std::int32_t[kTileHeight][kLanes];
using BatchSums = TileSums[kBatchGroups][2];

// Each step starts one product, and stores the oldest of those under way.
template <int Inputs, int Step>
HEXINFER_INLINE void sum_from(const std::byte* rows, const std::uint8_t* values, BatchSums& sums) {
  constexpr int group = Step / 2, half = Step % 2, oldest = Step - (kSumTiles - 1);
  if constexpr (group < kBatchGroups) {
    constexpr int inputs = kFirstInputTile + group % 2, weights = kFirstValueTile + half;
    if (half == 0) load_tile<inputs>(rows + group * Inputs, kInt8ChunkBytes<Inputs>);
    load_tile<weights>(values + group * Inputs * kPanel + half * kTileRowBytes, kLine);
    multiply_unsigned_weights<Step % kSumTiles, inputs, weights>();
  }
  if constexpr (oldest >= 0) {
    store_tile<oldest % kSumTiles>(sums[oldest / 2][oldest % 2], kTileRowBytes);
    zero_tile<oldest % kSumTiles>();
  }
  if constexpr (oldest + 1 < 2 * kBatchGroups) sum_from<Inputs, Step + 1>(rows, values, sums);
}

// Inlined, its addresses would be spilled, and reloaded among the tiles' stores.
template <int Inputs>
__attribute__((noinline)) void sum_batch(const std::byte* rows, const std::uint8_t* values,
                                         BatchSums& sums) {
  sum_from<Inputs, 0>(rows, values, sums);
}

using BatchScales = FP32Vec16[kBatchGroups];

// For 16 channels. A row's additions wait for each other, so several rows go side by side.
template <int Rows, int Inputs, bool HasOffsets>
HEXINFER_INLINE void add_rows(const std::int32_t* sums, const std::byte* records,
                              const BatchScales& scales, const BatchScales& offsets, float* out) {
  FP32Vec16 totals[Rows];
  HEXINFER_UNROLL
  for (int row = 0; row < Rows; ++row) totals[row] = load(out + row * kPanel);
  HEXINFER_UNROLL
  for (int i = 0; i < kBatchGroups; ++i, sums += kTileHeight * kPanel) {
    HEXINFER_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const std::byte* own = records + row * kInt8ChunkBytes<Inputs>;
      totals[row] =
          add_group<HasOffsets>(totals[row], load(sums + row * kLanes),
                                reinterpret_cast<const InputGroup*>(own)[i], scales[i], offsets[i]);
    }
    asm volatile("" ::: "memory");  // or GCC finishes one row before the next
  }
  HEXINFER_UNROLL
  for (int row = 0; row < Rows; ++row) totals[row].store(out + row * kPanel);
}

// Meanwhile it brings the next strip's rows into L1, since a tile load waits for all of its rows.
template <int Inputs, bool HasOffsets>
__attribute__((noinline)) void add_batch(const ChunkRows& strip, Index rows, Index first_group,
                                         const BatchSums& batch, ChunkFetcher& ahead) {
  constexpr Index kStride = kInt8ChunkBytes<Inputs>, kShare = kTileHeight * kStride / 8;
  auto next = reinterpret_cast<std::uintptr_t>(strip.rows) + kTileHeight * kStride;
  for (Index half = 0; half < 2; ++half) {
    BatchScales scales, offsets;
    HEXINFER_UNROLL
    for (int i = 0; i < kBatchGroups; ++i) {
      const Index place = ((first_group + i) * Inputs >> strip.group_shift) * kPanel;
      scales[i] = load(strip.scales.scales + place + half * kLanes);
      offsets[i] = HasOffsets ? load(strip.scales.offsets + place + half * kLanes) : scales[i];
    }
    const std::int32_t* sums = batch[0][half][0];
    const std::byte* records = strip.rows + kChunk + first_group * Index{sizeof(InputGroup)};
    float* totals = strip.totals + half * kLanes;
    const auto add = [&](auto count) __attribute__((always_inline)) {
      // Hidden from GCC, which would otherwise index them: that doubles each load's micro-ops.
      asm("" : "+r"(sums), "+r"(records));
      add_rows<count.value, Inputs, HasOffsets>(sums, records, scales, offsets, totals);
      sums += count.value * kLanes, records += count.value * kStride;
      totals += count.value * kPanel;
    };
    Index row = 0;
    for (; row + 4 <= rows; row += 4, next += kShare) {
      ahead.advance();
      HEXINFER_UNROLL
      for (std::uintptr_t i = 0; i < kShare; i += 64)
        __builtin_prefetch(reinterpret_cast<const void*>(next + i));
      add(Count<4>{});
    }
    for (; row < rows; ++row) add(Count<1>{});
  }
}

// For a whole chunk, with the tiles configured.
template <int Inputs>
void multiply_strips(ChunkRows at, Index rows, const Chunk& chunk) {
  constexpr Index kGroups = kChunk / Inputs;
  alignas(64) std::uint8_t values[kChunkSlices * kSliceCodes];
  alignas(64) BatchSums sums;
  ChunkFetcher ahead(chunk, 2 * most(1, rows / kTileHeight) * kGroups / kBatchGroups);
  unpack(chunk, nullptr, values);
  const auto fetch_half_a_pass = [&] {
    for (Index slice = 0; slice < kChunkSlices / 2; ++slice) ahead.advance();
  };
  const auto add = at.has_offsets ? add_batch<Inputs, true> : add_batch<Inputs, false>;
  for (; rows > 0; rows -= kTileHeight) {
    for (Index group = 0; group < kGroups; group += kBatchGroups) {
      fetch_half_a_pass();
      sum_batch<Inputs>(at.rows + group * Inputs, values + group * Inputs * kPanel, sums);
      fetch_half_a_pass();
      add(at, least(kTileHeight, rows), group, sums, ahead);
    }
    if (rows > kTileHeight)
      at.rows += kTileHeight * kInt8ChunkBytes<Inputs>, at.totals += kTileHeight * kPanel;
  }
}

}  // namespace
}  // namespace hexinfer

// Rows times one chunk of a grouped panel, on a matrix unit.
//
// Every group has its own scales, so its sums leave the tiles, and scaling them takes as long as
// making them. The two overlap: while the tiles sum one batch of groups for a strip of 16 rows, the
// vector units add the batch before to the totals.
#pragma once

#include "kernels/groups/tiles.h"

namespace hexinfer {
namespace {

constexpr Index kLeastGroupMatrixRows = 8;
constexpr int kBatchGroups = 4;
static_assert(kCodeRun == 4 && kTileHeight <= kSpareRows);

// Even and odd groups take turns in two sets of registers, as tiles are not renamed.
enum GroupTile { kLeftSums = 0, kRightSums = 2, kInputs = 4, kLeftValues = 6, kRightValues = 7 };

template <int Inputs>
void configure_group_tiles() {
  static constexpr TileConfig config = [] {
    TileConfig made;
    for (int tile = 0; tile <= kRightValues; ++tile) {
      made.rows[tile] = tile < kLeftValues ? kTileHeight : Inputs / kCodeRun;
      made.row_bytes[tile] = tile == kInputs || tile == kInputs + 1 ? Inputs : kTileRowBytes;
    }
    return made;
  }();
  configure_tiles(config);
}

using GroupSums = std::int32_t[kTileHeight * kPanel];

template <int Inputs, int Set>
HEXINFER_INLINE void start_group(const std::byte* rows, const std::uint8_t* values) {
  zero_tile<kLeftSums + Set>(), zero_tile<kRightSums + Set>();
  load_tile<kInputs + Set>(rows, kInt8ChunkBytes<Inputs>);
  load_tile<kLeftValues>(values, kLine);
  multiply_unsigned_weights<kLeftSums + Set, kInputs + Set, kLeftValues>();
  load_tile<kRightValues>(values + kTileRowBytes, kLine);
  multiply_unsigned_weights<kRightSums + Set, kInputs + Set, kRightValues>();
}

template <int Set>
HEXINFER_INLINE void store_group(GroupSums& sums) {
  store_tile<kLeftSums + Set>(sums, kPanel * sizeof(std::int32_t));
  store_tile<kRightSums + Set>(sums + kLanes, kPanel * sizeof(std::int32_t));
}

struct Batch {
  Index first_row, rows, first_group;
  const GroupSums* sums;
};

// Adds one batch to the totals, some rows at a time.
template <int Inputs, bool HasOffsets>
class BatchAdder {
 public:
  HEXINFER_INLINE BatchAdder(const ChunkRows& at, const Batch& batch) : at_(at), batch_(batch) {
    HEXINFER_UNROLL
    for (int i = 0; i < 2 * kBatchGroups; ++i) {
      const Index group = (batch.first_group + i / 2) * Inputs >> at.group_shift;
      scales_[i] = load(at.scales.scales + group * kPanel + i % 2 * kLanes);
      if (HasOffsets) offsets_[i] = load(at.scales.offsets + group * kPanel + i % 2 * kLanes);
    }
  }

  HEXINFER_INLINE void add(Index first, Index end) const {
    for (Index row = first; row < least(end, batch_.rows); ++row) {
      const std::byte* chunk = at_.rows + (batch_.first_row + row) * kInt8ChunkBytes<Inputs>;
      const auto* records =
          reinterpret_cast<const InputGroup*>(chunk + kChunk) + batch_.first_group;
      float* totals = at_.totals + (batch_.first_row + row) * kPanel;
      FP32Vec16 halves[2] = {load(totals), load(totals + kLanes)};
      HEXINFER_UNROLL
      for (int i = 0; i < 2 * kBatchGroups; ++i) {
        const FP32Vec16 sums = load(batch_.sums[i / 2] + row * kPanel + i % 2 * kLanes);
        halves[i % 2] = add_group<HasOffsets>(halves[i % 2], sums, records[i / 2], scales_[i],
                                              HasOffsets ? offsets_[i] : scales_[i]);
      }
      halves[0].store(totals), halves[1].store(totals + kLanes);
    }
  }

 private:
  const ChunkRows at_;
  const Batch batch_;
  FP32Vec16 scales_[2 * kBatchGroups], offsets_[2 * kBatchGroups];
};

// For a whole chunk, with the tiles configured.
template <int Inputs, bool HasOffsets>
void multiply_strips(const ChunkRows& at, Index rows, const Chunk& chunk) {
  constexpr Index kGroups = kChunk / Inputs, kGroupCodes = Inputs * kPanel;
  const Index strips = (rows + kTileHeight - 1) / kTileHeight;
  alignas(64) std::uint8_t values[kChunkSlices * kSliceCodes];
  alignas(64) GroupSums sums[2][kBatchGroups];
  ChunkFetcher ahead(chunk, 1 + strips * kGroups / kChunkSlices);
  unpack(chunk, ahead, values);

  Batch before = {0, 0, 0, nullptr};
  for (Index row = 0; row < rows; row += kTileHeight) {
    for (Index group = 0; group < kGroups; group += kBatchGroups) {
      const BatchAdder<Inputs, HasOffsets> adder(at, before);
      const std::byte* inputs = at.rows + row * kInt8ChunkBytes<Inputs> + group * Inputs;
      const std::uint8_t* weights = values + group * kGroupCodes;
      GroupSums* made = sums[group / kBatchGroups % 2];
      start_group<Inputs, 0>(inputs, weights);
      start_group<Inputs, 1>(inputs + Inputs, weights + kGroupCodes);
      ahead.advance(), adder.add(0, 4);
      store_group<0>(made[0]);
      start_group<Inputs, 0>(inputs + 2 * Inputs, weights + 2 * kGroupCodes);
      ahead.advance(), adder.add(4, 8);
      store_group<1>(made[1]);
      start_group<Inputs, 1>(inputs + 3 * Inputs, weights + 3 * kGroupCodes);
      ahead.advance(), adder.add(8, 12);
      store_group<0>(made[2]);
      ahead.advance(), adder.add(12, 14);
      store_group<1>(made[3]);
      adder.add(14, 16);
      before = {row, least(kTileHeight, rows - row), group, made};
    }
  }
  BatchAdder<Inputs, HasOffsets>(at, before).add(0, kTileHeight);
}

}  // namespace
}  // namespace hexinfer

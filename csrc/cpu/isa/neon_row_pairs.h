// Several rows times one chunk of a grouped panel, with SDOT or SMMLA.
//
// Scaling a group's sums takes as many instructions as SMMLA takes to make them, so little else may
// be added: two rows' totals stay in registers for the whole chunk, and the values, unpacked once,
// lie in the order that they are read.
#pragma once

#include "isa/neon_quads.h"

namespace hexinfer {
namespace {

// Two rows by four channels take two registers. `arranged` goes from a register for each row to the
// order that the products come in, and back. A RowPair is 16 inputs of both rows.
#ifdef __ARM_FEATURE_MATMUL_INT8
// A register has both rows of two channels, so it needs each of their scales twice.
constexpr Index kScaleCopies = 2;

HEXINFER_INLINE float32x4x2_t arranged(float32x4_t a, float32x4_t b) { return zip_halves(a, b); }

// From four inputs of four channels in each vector, to eight of two.
HEXINFER_INLINE int8x16x2_t arranged(int8x16_t a, int8x16_t b) {
  const int32x4x2_t both = vzipq_s32(vreinterpretq_s32_s8(a), vreinterpretq_s32_s8(b));
  return {{vreinterpretq_s8_s32(both.val[0]), vreinterpretq_s8_s32(both.val[1])}};
}

// The two rows' InputGroups, for either register.
struct RecordPair {
  Quad scale, sum;

  HEXINFER_INLINE RecordPair(Record first, Record second) {
    float32x4_t both = vcombine_f32(first.scale.both, second.scale.both);
    asm("" : "+w"(both));  // or clang builds each from four parts
    scale = {vtrn1q_f32(both, both)}, sum = {vtrn2q_f32(both, both)};
  }
  HEXINFER_INLINE RecordPair operator[](int) const { return *this; }
};

struct RowPair {
  int8x16_t halves[2];

  static HEXINFER_INLINE RowPair of(int8x16_t first, int8x16_t second) {
    const float32x4x2_t both =
        zip_halves(vreinterpretq_f32_s8(first), vreinterpretq_f32_s8(second));
    return {{vreinterpretq_s8_f32(both.val[0]), vreinterpretq_s8_f32(both.val[1])}};
  }
  HEXINFER_INLINE void add(const int8x16x4_t& values, int32x4_t (&sums)[2]) const {
    HEXINFER_UNROLL
    for (int v = 0; v < 4; ++v) sums[v % 2] = vmmlaq_s32(sums[v % 2], halves[v / 2], values.val[v]);
  }
};

// Both registers have the same rows, and so the same start.
template <std::size_t Parts>
HEXINFER_INLINE int32x4x2_t starts_for_whole_bytes(const RowPair (&parts)[Parts]) {
  int32x4_t sums = {};
  HEXINFER_UNROLL
  for (std::size_t i = 0; i < 2 * Parts; ++i)
    sums = vmmlaq_s32(sums, parts[i / 2].halves[i % 2], vdupq_n_s8(1));
  return {{sums << 7, sums << 7}};
}
#else
constexpr Index kScaleCopies = 1;

HEXINFER_INLINE float32x4x2_t arranged(float32x4_t a, float32x4_t b) { return {{a, b}}; }
HEXINFER_INLINE int8x16x2_t arranged(int8x16_t a, int8x16_t b) { return {{a, b}}; }

using RecordPair = Record[2];

struct RowPair {
  int8x16_t rows[2];

  static HEXINFER_INLINE RowPair of(int8x16_t first, int8x16_t second) { return {{first, second}}; }
  HEXINFER_INLINE void add(const int8x16x4_t& values, int32x4_t (&sums)[2]) const {
    unrolled<4>([&](auto v) __attribute__((always_inline)) {
      add_dot<v.value>(sums[0], values.val[v.value], rows[0]);
      add_dot<v.value>(sums[1], values.val[v.value], rows[1]);
    });
  }
};

template <std::size_t Parts>
HEXINFER_INLINE int32x4x2_t starts_for_whole_bytes(const RowPair (&parts)[Parts]) {
  int16x8_t rows[2];
  HEXINFER_UNROLL
  for (int row = 0; row < 2; ++row) {
    rows[row] = vpaddlq_s8(parts[0].rows[row]);
    if (Parts > 1) rows[row] = vpadalq_s8(rows[row], parts[Parts - 1].rows[row]);
  }
  const int16x8_t fours = vpaddq_s16(rows[0], rows[1]), twos = vpaddq_s16(fours, fours);
  const int32x4_t both = vpaddlq_s16(twos) << 7;
  return {{vdupq_laneq_s32(both, 0), vdupq_laneq_s32(both, 1)}};
}
#endif

// One chunk, as `multiply_pair` reads it.
struct ArrangedChunk {
  // [groups][kQuads][the group's vectors of those channels]
  alignas(64) std::int8_t values[kChunkSlices * kSliceCodes];
  // [groups][scales, and then offsets if there are any][kQuads][kScaleCopies][4]
  alignas(64) float scales[kChunk / 16 * 2 * kPanel * kScaleCopies];
  Index groups;
};

template <int Inputs, bool WholeBytes, typename Slice>
HEXINFER_INLINE void arrange_slice(const Slice& slice, std::int8_t* out) {
  HEXINFER_UNROLL
  for (Index quad = 0; quad < kQuads; ++quad) {
    int8x16_t lines[8];
    HEXINFER_UNROLL
    for (Index line = 0; line < 8; ++line)
      lines[line] = as_signed<WholeBytes>(slice(line * kLine + quad * Codes::kCount));
    HEXINFER_UNROLL
    for (Index k = 0; k < kSlice; k += 2 * kCodeRun) {
      const int8x16x2_t two = arranged(lines[k / kCodeRun], lines[k / kCodeRun + 1]);
      std::int8_t* place = out + (k - k % Inputs) * kPanel + (quad * Inputs + k % Inputs) * 4;
      vst1q_s8(place, two.val[0]), vst1q_s8(place + 16, two.val[1]);
    }
  }
}

template <int Inputs, bool WholeBytes>
void arrange_values(const Chunk& chunk, ChunkFetcher* ahead, std::int8_t* __restrict out) {
  with_packing(chunk.layout, [&](auto bits, auto table) {
    if constexpr (table.value || (bits.value == 8) == WholeBytes) {
      SliceCursor codes(chunk);
      for (Index slice = 0; slice < chunk.slices; ++slice, codes.advance(), out += kSliceCodes) {
        if (ahead) ahead->advance();
        asm("" : "+r"(out));  // or the stores lie too far from their base to be paired
        arrange_slice<Inputs, WholeBytes>(
            PackedSlice<bits.value, table.value>{codes.get(), chunk.layout.table}, out);
      }
    }
  });
}

template <int Inputs>
void arrange_scales(const ChunkRows& at, Index groups, float* __restrict out) {
  const auto copy = [&](const float* from) __attribute__((always_inline)) {
    HEXINFER_UNROLL
    for (Index first = 0; first < kPanel; first += 4) {
      const float32x4_t four = vld1q_f32(from + first);
      HEXINFER_UNROLL
      for (Index i = 0; i < kScaleCopies; ++i, out += 4)
        vst1q_f32(out, arranged(four, four).val[i]);
    }
  };
  for (Index group = 0; group < groups; ++group) {
    const Index place = (group * Inputs >> at.group_shift) * kPanel;
    copy(at.scales.scales + place);
    if (at.has_offsets) copy(at.scales.offsets + place);
  }
}

// One group, in every channel. The quads that take their scales from one load go side by side.
template <bool WholeBytes, bool HasOffsets, std::size_t Parts>
HEXINFER_INLINE void add_pair_group(const RowPair (&inputs)[Parts], const RecordPair& records,
                                    const std::int8_t*& values, const float* scales,
                                    float32x4_t (&totals)[kQuads][2]) {
  constexpr int kTogether = 2 / kScaleCopies;
  const int32x4x2_t start = starts_for_whole_bytes(inputs);
  HEXINFER_UNROLL
  for (int q = 0; q < kQuads; q += kTogether) {
    int32x4_t sums[kTogether][2];
    HEXINFER_UNROLL
    for (auto& two : sums) {
      two[0] = WholeBytes ? start.val[0] : zeros(), two[1] = WholeBytes ? start.val[1] : zeros();
      HEXINFER_UNROLL
      for (const RowPair& part : inputs) part.add(load_next(values), two), finish(two);
    }
    HEXINFER_UNROLL
    for (int i = 0; i < 2 * kTogether; ++i) {
      const float* own = scales + (2 * q + i) * kScaleCopies / 2 * 4;
      add_quad<HasOffsets>(totals[q + i / 2][i % 2], sums[i / 2][i % 2], records[i % 2], own,
                           own + kPanel * kScaleCopies);
    }
    finish(totals[q]), finish(totals[q + kTogether - 1]);
  }
}

// The second row lies `apart` rows after the first: 0 pairs an odd one with itself.
template <int Inputs, bool WholeBytes, bool HasOffsets>
HEXINFER_INLINE void multiply_pair(const std::byte* row, float* out, Index apart,
                                   const ArrangedChunk& chunk) {
  const auto *first = reinterpret_cast<const std::int8_t*>(row),
             *second = first + apart * kInt8ChunkBytes<Inputs>;
  const auto *first_record = reinterpret_cast<const InputGroup*>(first + kChunk),
             *second_record = reinterpret_cast<const InputGroup*>(second + kChunk);
  float* second_out = out + apart * kPanel;
  asm("" : "+r"(second_out));  // as an index, it would keep the loads from being paired
  float32x4_t totals[kQuads][2];
  HEXINFER_UNROLL
  for (int q = 0; q < kQuads; ++q) {
    const float32x4x2_t two = arranged(vld1q_f32(out + 4 * q), vld1q_f32(second_out + 4 * q));
    totals[q][0] = two.val[0], totals[q][1] = two.val[1];
  }

  const std::int8_t* values = chunk.values;
  const float* scales = chunk.scales;
  Index left = chunk.groups;
  do {
    RowPair inputs[Inputs / 16];
    HEXINFER_UNROLL
    for (RowPair& part : inputs)
      part = RowPair::of(vld1q_s8(first), vld1q_s8(second)), first += 16, second += 16;
    const RecordPair records = {Record::load(first_record++), Record::load(second_record++)};
    asm("" : "+r"(first), "+r"(second), "+r"(first_record), "+r"(second_record));
    add_pair_group<WholeBytes, HasOffsets>(inputs, records, values, scales, totals);
    scales += (1 + HasOffsets) * kPanel * kScaleCopies;
  } while (--left);

  HEXINFER_UNROLL
  for (int side = 0; side < 2; ++side) {
    HEXINFER_UNROLL
    for (int q = 0; q < kQuads; ++q)
      vst1q_f32((side ? second_out : out) + 4 * q, arranged(totals[q][0], totals[q][1]).val[side]);
  }
}

template <int Inputs, bool WholeBytes, bool HasOffsets>
__attribute__((noinline)) void multiply_arranged(const std::byte* row, float* out, Index rows,
                                                 const ArrangedChunk& chunk, ChunkFetcher& ahead) {
  for (; rows > 0; rows -= 2, row += 2 * kInt8ChunkBytes<Inputs>, out += 2 * kPanel) {
    ahead.advance();
    multiply_pair<Inputs, WholeBytes, HasOffsets>(row, out, rows > 1, chunk);
  }
}

template <int Inputs, bool WholeBytes>
void multiply_pairs(const ChunkRows& at, Index rows, const Chunk& chunk) {
  // Each pair fetches a slice of the next chunk, if there are enough of them.
  ChunkFetcher ahead(chunk, 1);
  ArrangedChunk ready;
  ready.groups = chunk.slices * (kSlice / Inputs);
  arrange_values<Inputs, WholeBytes>(chunk, rows < 2 * kChunkSlices ? &ahead : nullptr,
                                     ready.values);
  arrange_scales<Inputs>(at, ready.groups, ready.scales);
  const auto multiply = at.has_offsets ? multiply_arranged<Inputs, WholeBytes, true>
                                       : multiply_arranged<Inputs, WholeBytes, false>;
  multiply(at.rows, at.totals, rows, ready, ahead);
}

template <int Inputs>
ChunkKernel row_pairs_kernel(const GroupLayout& layout) {
  return layout.value_bits == 8 ? multiply_pairs<Inputs, true> : multiply_pairs<Inputs, false>;
}

}  // namespace
}  // namespace hexinfer

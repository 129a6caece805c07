// One row times one chunk of a grouped panel, with SDOT. It is bound by memory, so it unpacks the
// codes in registers. SMMLA would gain nothing without a second row.
#pragma once

#include "isa/neon_quads.h"

namespace hexinfer {
namespace {

// Adds `Runs` lines of a slice, from `first_line` on, to the sums. Codes of one plane are read in
// order through `next`, four vectors at once.
template <int Runs, bool WholeBytes, int Bits, bool Table>
HEXINFER_INLINE void add_lines(const PackedSlice<Bits, Table>& slice, const std::int8_t*& next,
                               int first_line, const std::int8_t* row, int32x4_t (&sums)[2][4]) {
  constexpr int kTogether = 8 / low_plane(Bits);  // lines that share their bytes
  const int8x16_t inputs[2] = {vld1q_s8(row), vld1q_s8(row + Runs * kCodeRun - 16)};
  unrolled<2 * Runs / kTogether>([&](auto step) __attribute__((always_inline)) {
    constexpr int half = step.value % 2;
    const int8x16x4_t bytes = low_plane(Bits) == Bits ? load_next(next) : int8x16x4_t{};
    unrolled<kTogether>([&](auto field) __attribute__((always_inline)) {
      constexpr int run = decltype(step)::value / 2 * kTogether + field.value;
      HEXINFER_UNROLL
      for (int q = 0; q < 4; ++q) {
        Codes codes = {vreinterpretq_u8_s8(bytes.val[q])};
        if (low_plane(Bits) != Bits)
          codes = slice((first_line + run) * kLine + (4 * half + q) * Codes::kCount);
        else
          codes = Bits == 8 ? codes.flipped() : codes.field(field.value * Bits, Bits, 0);
        if (Table) codes = codes.look_up(slice.table);
        add_dot<run % 4>(sums[half][q], as_signed<WholeBytes>(codes), inputs[run / 4]);
      }
    });
    finish(sums[half]);
  });
}

// The codes are one stream, which it leaves to the core's own prefetcher.
template <int Inputs, bool WholeBytes, int Bits, bool Table>
void multiply_lone_row(const ChunkRows& rows, Index, const Chunk& chunk) {
  constexpr int kRuns = Inputs / kCodeRun;
  const ChunkRows at = rows;
  const Index header_bytes = chunk.layout.header.bytes;
  Prefetcher{reinterpret_cast<std::uintptr_t>(chunk.header() + header_bytes), header_bytes / 64}
      .advance();
  const auto* row = reinterpret_cast<const std::int8_t*>(at.rows);
  const auto* records = reinterpret_cast<const InputGroup*>(at.rows + kChunk);
  float32x4_t totals[kQuads];
  HEXINFER_UNROLL
  for (int q = 0; q < kQuads; ++q) totals[q] = vld1q_f32(at.totals + 4 * q);
  SliceCursor codes(chunk);
  for (Index input = 0, end = chunk.slices * kSlice; input < end; codes.advance()) {
    const PackedSlice<Bits, Table> slice = {codes.get(), chunk.layout.table};
    const auto* next = reinterpret_cast<const std::int8_t*>(slice.planes);
    HEXINFER_UNROLL
    for (int line = 0; line < 8; line += kRuns, input += Inputs, row += Inputs) {
      const int32x4_t start = WholeBytes ? start_for_whole_bytes<Inputs>(row) : int32x4_t{};
      int32x4_t sums[2][4] = {{start, start, start, start}, {start, start, start, start}};
      add_lines<kRuns, WholeBytes>(slice, next, line, row, sums);
      const float* scales = at.scales.scales + (input >> at.group_shift) * kPanel;
      const float* offsets = at.scales.offsets + (input >> at.group_shift) * kPanel;
      const auto add = [&](auto has_offsets) __attribute__((always_inline)) {
        const Record record = Record::load(records++);
        HEXINFER_UNROLL
        for (int q = 0; q < kQuads; ++q)
          add_quad<has_offsets.value>(totals[q], sums[q / 4][q % 4], record, scales + 4 * q,
                                      offsets + 4 * q);
      };
      asm(""
          : "+r"(scales), "+r"(row));  // or GCC indexes them, and cannot load two vectors at once
      at.has_offsets ? add(Flag<true>{}) : add(Flag<false>{});
    }
  }
  HEXINFER_UNROLL
  for (int q = 0; q < kQuads; ++q) vst1q_f32(at.totals + 4 * q, totals[q]);
}

template <int Inputs>
ChunkKernel lone_row_kernel(const GroupLayout& layout) {
  ChunkKernel kernel = multiply_lone_row<Inputs, true, 4, true>;
  with_packing(layout, [&](auto bits, auto table) {
    if (!table.value || layout.value_bits < 8)
      kernel = multiply_lone_row<Inputs, bits.value == 8, bits.value, table.value>;
  });
  return kernel;
}

}  // namespace
}  // namespace hexinfer

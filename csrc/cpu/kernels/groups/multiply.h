// Prepared rows times one grouped panel, a chunk at a time.
#pragma once

#include "kernels/groups/fp8.h"
#include "kernels/groups/tiles.h"
#ifdef HEXINFER_MATRIX_UNIT
#include "kernels/groups/matrix.h"
#endif
#ifdef HEXINFER_NEON_DOT
#include "isa/neon_one_row.h"
#include "isa/neon_row_pairs.h"
#endif

namespace hexinfer {
namespace {

template <int Inputs>
void multiply_int8(const ChunkRows& at, Index rows, const Chunk& chunk) {
#ifdef HEXINFER_MATRIX_UNIT
  if (rows >= least_matrix_rows(Inputs) && chunk.slices == kChunkSlices)
    return multiply_strips<Inputs>(at, rows, chunk);
#endif
  multiply_rows<Inputs>(at, rows, chunk);
}

template <int Inputs>
ChunkKernel int8_kernel(const GroupLayout& layout, Index rows) {
#ifdef HEXINFER_NEON_DOT
  return rows == 1 ? lone_row_kernel<Inputs>(layout) : row_pairs_kernel<Inputs>(layout);
#else
  return rows == 1 ? one_row_kernel<Inputs>(layout) : multiply_int8<Inputs>;
#endif
}

inline ChunkKernel kernel_for(const GroupLayout& layout, Index rows) {
  if (layout.fp8) return multiply_fp8;
  const bool halves = 1 << layout.group_shift < kSlice;
  return halves ? int8_kernel<16>(layout, rows) : int8_kernel<32>(layout, rows);
}

void multiply_groups(const Factor& factor, Index panel, Index first_row, Index rows,
                     float* totals) {
  const GroupLayout& layout = *factor.panels.groups;
  for (Index i = 0; i < rows * kPanel; i += kLanes) all(0).store(totals + i);
  ChunkScales scales;
  ChunkRows at = {factor.rows + first_row * factor.row_stride, totals, scales, layout.group_shift,
                  layout.offsets != Offsets::none};
  const ChunkKernel multiply = kernel_for(layout, rows);
  for_each_chunk_of(factor.panels, panel, [&](const Chunk& chunk) __attribute__((always_inline)) {
    if (chunk.number > 0) at.rows += factor.chunk_stride;
    decode_scales(chunk, scales);
    multiply(at, rows, chunk);
  });
}

}  // namespace
}  // namespace hexinfer

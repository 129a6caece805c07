// Prepared rows times one grouped panel, a chunk at a time.
#pragma once

#include "kernels/float_tile.h"
#include "kernels/groups/tiles.h"
#ifdef HEXINFER_MATRIX_UNIT
#include "kernels/groups/matrix.h"
#endif

namespace hexinfer {
namespace {

// The weights lie as [inputs][kPanel]. Many rows share them as floats.
inline void multiply_fp8(const ChunkRows& at, Index rows, const Chunk& chunk) {
  constexpr Index stride = kFloatChunkBytes / sizeof(float);
  ChunkFetcher ahead(chunk, 1);
  SliceCursor cursor(chunk);
  for (Index slice = 0; slice < chunk.slices; ++slice, cursor.advance()) {
    ahead.fetch(cursor, 8);
    const auto* codes = reinterpret_cast<const E4M3*>(cursor.get());
    const float* scales = at.scales.scales + (slice * kSlice >> at.group_shift) * kPanel;
    alignas(64) float weights[kSliceCodes], sums[kTileRows * kPanel];
    for (Index i = 0; rows > 1 && i < kSliceCodes; i += kLanes) load(codes + i).store(weights + i);
    for (Index row = 0; row < rows; row += kTileRows) {
      const Index height = least(kTileRows, rows - row);
      const float* x = reinterpret_cast<const float*>(at.rows) + row * stride + slice * kSlice;
      if (rows == 1)
        float_tile<1>(x, stride, codes, kSlice, sums, kPanel, {});
      else
        float_matmul(height, x, stride, weights, kSlice, sums, kPanel);
      float* totals = at.totals + row * kPanel;
      for (Index i = 0; i < height * kPanel; i += kLanes)
        fma(load(sums + i), load(scales + i % kPanel), load(totals + i)).store(totals + i);
    }
  }
}

template <int Inputs>
void multiply_int8(const ChunkRows& at, Index rows, const Chunk& chunk) {
#ifdef HEXINFER_MATRIX_UNIT
  if (rows >= kLeastGroupMatrixRows && chunk.slices == kChunkSlices) {
    // The tiles are set up and released in every call: other libraries use them too.
    if (chunk.number == 0) configure_group_tiles<Inputs>();
    (at.has_offsets ? multiply_strips<Inputs, true> : multiply_strips<Inputs, false>)(at, rows,
                                                                                      chunk);
    if (chunk.number + 1 == chunk.layout.slices / kChunkSlices) release_tiles();
    return;
  }
#endif
  multiply_rows<Inputs>(at, rows, chunk);
}

inline ChunkKernel kernel_for(const GroupLayout& layout, Index rows) {
  if (layout.fp8) return multiply_fp8;
  if (1 << layout.group_shift < kSlice)
    return rows == 1 ? one_row_kernel<16>(layout) : multiply_int8<16>;
  return rows == 1 ? one_row_kernel<32>(layout) : multiply_int8<32>;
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

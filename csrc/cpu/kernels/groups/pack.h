// Filling a grouped panel, and reading one channel's weights back.
#pragma once

#include "kernels/groups/codes.h"
#include "kernels/groups/scales.h"

namespace hexinfer {
namespace {

template <Index Run>
void gather_slice(const GroupTensors& from, Index panel, Index first, Index inputs,
                  std::uint8_t* codes) {
  for (Index channel = 0; channel < least(kPanel, from.outputs - panel * kPanel); ++channel) {
    const std::byte* row = from.codes.data + (panel * kPanel + channel) * from.codes.stride;
    std::uint8_t own[kSlice] = {};
    if (first + kSlice <= inputs)
      __builtin_memcpy(own, row + first, kSlice);
    else
      __builtin_memcpy(own, row + first, std::size_t(inputs - first));
    for (Index k = 0; k < kSlice; k += Run)
      __builtin_memcpy(codes + k * kPanel + channel * Run, own + k, Run);
  }
}

template <std::size_t Size>
void gather_scales(const ByteRows& from, Index first_row, Index rows, Index first, Index end,
                   std::byte* out) {
  for (Index row = 0; from.data && row < rows; ++row)
    for (Index i = first; i < end; ++i)
      __builtin_memcpy(out + ((i - first) * kPanel + row) * Index{Size},
                       from.data + (first_row + row) * from.stride + i * Index{Size}, Size);
}

// The panel starts as zeros, and its padding stays so.
void pack_groups(const GroupTensors& from, const Panels& panels, Index panel) {
  const GroupLayout& layout = *panels.groups;
  for_each_chunk_of(panels, panel, [&](const Chunk& chunk) {
    const Index first = chunk.number * kChunk, last = least(first + kChunk, layout.inputs) - 1;
    SliceCursor planes(chunk);
    for (Index slice = 0; slice < chunk.slices; ++slice, planes.advance()) {
      alignas(64) std::uint8_t codes[kSliceCodes] = {};
      (layout.fp8 ? gather_slice<1> : gather_slice<kCodeRun>)(from, panel, first + slice * kSlice,
                                                              layout.inputs, codes);
      if (layout.bits == 8 && !layout.fp8) flip_for_isa(codes, kSliceCodes);
      pack_slice(codes, layout.bits, planes.get());
    }
    const auto gather = [&](const ByteRows& rows, Index size, int shift, Index place) {
      (size == 4   ? gather_scales<4>
       : size == 2 ? gather_scales<2>
                   : gather_scales<1>)(rows, panel * kPanel,
                                       least(kPanel, from.outputs - panel * kPanel), first >> shift,
                                       (last >> shift) + 1, chunk.header() + place);
    };
    gather(from.scales, layout.scale_size, layout.block_shift, 0);
    gather(from.minimums, layout.scale_size, layout.block_shift, chunk.places().minimums);
    gather(from.subscales, 1, layout.group_shift, chunk.places().subscales);
    gather(from.subminimums, 1, layout.group_shift, chunk.places().subminimums);
  });
}

void read_row(const Panels& panels, Index channel, float* out) {
  const GroupLayout& layout = *panels.groups;
  const Index own = channel % kPanel;
  for_each_chunk_of(panels, channel / kPanel, [&](const Chunk& chunk) {
    ChunkScales decoded;
    decode_scales(chunk, decoded);
    alignas(64) std::uint8_t values[kChunkSlices * kSliceCodes];
    unpack(chunk, nullptr, values);
    if (layout.value_bits == 8 && !layout.fp8) flip_for_isa(values, chunk.slices * kSliceCodes);
    const Index first = chunk.number * kChunk, count = least(kChunk, layout.inputs - first);
    for (Index k = 0; k < count; k += kLanes) {
      std::uint8_t run[kLanes];
      for (Index i = 0; i < kLanes; ++i)
        run[i] = values[layout.fp8 ? (k + i) * kPanel + own : code_place(k + i, own)];
      const FP32Vec16 levels = layout.fp8 ? load(reinterpret_cast<const E4M3*>(run))
                                          : load(run) - all(float(layout.zero));
      const Index place = (k >> layout.group_shift) * kPanel + own;
      const float offset = layout.offsets == Offsets::none ? 0 : decoded.offsets[place];
      store(levels * all(decoded.scales[place]) - all(offset), out + first + k, count - k);
    }
  });
}

}  // namespace
}  // namespace hexinfer

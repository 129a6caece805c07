// Finding the parts of a grouped panel, and fetching them ahead of their use.
#pragma once

#include "kernels/groups/abi.h"
#include "kernels/scalar.h"

namespace hexinfer {
namespace {

HEXINFER_INLINE Index slice_offset(const GroupLayout& layout, Index chunk, Index slice) {
  const Index whole = layout.slices / kChunkSlices, rest = layout.slices % kChunkSlices;
  return (slice * whole + least(slice, rest) + chunk) * layout.slice_bytes;
}

struct Chunk {
  const GroupLayout& layout;
  std::byte* panel;
  Index number, slices;

  HEXINFER_INLINE std::uint8_t* codes(Index slice) const {
    return reinterpret_cast<std::uint8_t*>(panel + slice_offset(layout, number, slice));
  }
  std::byte* header() const { return panel + layout.headers_at + number * layout.header.bytes; }
  const ChunkHeader& places() const {
    return slices == kChunkSlices ? layout.header : layout.last_header;
  }
  // How many groups or blocks it has.
  Index count(int shift) const { return ((slices * kSlice - 1) >> shift) + 1; }
};

template <typename Body>
HEXINFER_INLINE void for_each_chunk_of(const Panels& panels, Index panel, Body body) {
  const GroupLayout& layout = *panels.groups;
  for (Index first = 0; first < layout.slices; first += kChunkSlices)
    body(Chunk{layout, panels.values + panel * panels.stride, first / kChunkSlices,
               least(kChunkSlices, layout.slices - first)});
}

constexpr Index kChunksAhead = 2;

// Fetches a coming chunk, of this panel or the next in memory, evenly over some passes through the
// present one. A burst would stall the arithmetic.
class ChunkFetcher {
 public:
  HEXINFER_INLINE ChunkFetcher(const Chunk& present, Index passes)
      : layout_(present.layout), chunk_(present.number + kChunksAhead), passes_(passes) {
    const Index chunks = (layout_.slices + kChunkSlices - 1) / kChunkSlices;
    panel_ = reinterpret_cast<std::uintptr_t>(present.panel);
    if (chunk_ >= chunks) chunk_ -= chunks, panel_ += std::uintptr_t(layout_.panel_bytes);
  }

  // Once for each slice of each pass.
  HEXINFER_INLINE void advance() {
    if (--wait_ > 0) return;
    wait_ = passes_;
    fetch(slice_++, layout_.bits);
  }

  HEXINFER_INLINE void fetch(Index slice, int bits) const {
    const auto codes = panel_ + std::uintptr_t(slice_offset(layout_, chunk_, slice));
    Prefetcher{codes, bits * kSlice * kPanel / 8 / 64}.advance();
    const Index share = layout_.header.bytes / kChunkSlices;
    const Index header = layout_.headers_at + (chunk_ * kChunkSlices + slice) * share;
    Prefetcher{panel_ + std::uintptr_t(header), (share + 63) / 64}.advance();
  }

 private:
  const GroupLayout& layout_;
  std::uintptr_t panel_;  // not a pointer: it may run past the last panel
  Index chunk_, passes_, slice_ = 0, wait_ = 1;
};

}  // namespace
}  // namespace hexinfer

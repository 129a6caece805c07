// Finding the parts of a grouped panel, and fetching them ahead of their use.
#pragma once

#include "kernels/groups/abi.h"
#include "kernels/scalar.h"

namespace hexinfer {
namespace {

struct Chunk {
  const GroupLayout& layout;
  std::byte* panel;
  Index number, slices;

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
  std::byte* values = panels.values + panel * panels.stride;
  for (Index number = 0; number < layout.chunks; ++number)
    body(Chunk{layout, values, number, least(kChunkSlices, layout.slices - number * kChunkSlices)});
}

// Steps through the codes of a chunk's slices.
class SliceCursor {
 public:
  HEXINFER_INLINE explicit SliceCursor(const Chunk& chunk)
      : slice_bytes_(std::uintptr_t(chunk.layout.slice_bytes)),
        step_(std::uintptr_t(chunk.layout.slice_step)),
        at_(reinterpret_cast<std::uintptr_t>(chunk.panel + chunk.number * chunk.layout.chunk_step)),
        longer_end_(at_ + std::uintptr_t(chunk.layout.longer_end)) {}

  HEXINFER_INLINE std::uint8_t* get() const { return reinterpret_cast<std::uint8_t*>(at_); }
  HEXINFER_INLINE void advance() { at_ += step_ + (at_ < longer_end_ ? slice_bytes_ : 0); }

 private:
  std::uintptr_t slice_bytes_, step_, at_, longer_end_;
};

// Fetches the next chunk, of this panel or the one after it, evenly over some passes through the
// present one. A burst would stall the arithmetic.
class ChunkFetcher {
 public:
  HEXINFER_INLINE ChunkFetcher(const Chunk& present, Index passes)
      : slice_(present), bits_(present.layout.bits), passes_(passes) {
    const GroupLayout& layout = present.layout;
    const bool wraps = present.number + 1 == layout.chunks;
    const Index further = wraps ? -present.number : 1, panel = wraps ? layout.panel_bytes : 0;
    lead_ = std::uintptr_t(panel + further * layout.chunk_step);
    header_ = reinterpret_cast<std::uintptr_t>(present.header()) +
              std::uintptr_t(panel + further * layout.header.bytes);
    share_ = std::uintptr_t(layout.header.bytes) / kChunkSlices;
  }

  // Once for each slice of each pass. Further calls do nothing.
  HEXINFER_INLINE void advance() {
    if (--wait_ > 0 || left_ == 0) return;
    wait_ = passes_, --left_;
    fetch(slice_, bits_);
    slice_.advance();
  }

  // Or once for each slice of the only pass.
  HEXINFER_INLINE void fetch(const SliceCursor& present, int bits) {
    const auto codes = reinterpret_cast<std::uintptr_t>(present.get()) + lead_;
    Prefetcher{codes, bits * kSlice * kPanel / 8 / 64}.advance();
    std::uintptr_t line = header_;
    header_ += share_;
    do Prefetcher{line, 1}.advance();
    while ((line += 64) < header_);
  }

 private:
  SliceCursor slice_;
  std::uintptr_t lead_, header_, share_;  // not pointers: they may run past the last panel
  int bits_;
  Index passes_, wait_ = 1, left_ = kChunkSlices;
};

}  // namespace
}  // namespace hexinfer

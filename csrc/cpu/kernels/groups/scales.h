// From a chunk's header to a float scale and offset for each of its groups.
#pragma once

#include "kernels/groups/chunks.h"
#include "kernels/math.h"

#include HEXINFER_GROUPS_HEADER

namespace hexinfer {
namespace {

// Both are [groups][kPanel]. A weight is `scale * level - offset`.
struct ChunkScales {
  alignas(64) float scales[kChunk / 16 * kPanel], offsets[kChunk / 16 * kPanel];
};

// A byte of 0 stands for 2^-128, which only scales zeros, and as a subnormal would be slow.
HEXINFER_INLINE PanelFloats load_e8m0(const std::uint8_t* p) {
  const auto powers = [](const std::uint8_t* bytes) {
    return (load(bytes) + all(kRounder)).low_bits_as_exponent() * all(0.5f);
  };
  return PanelFloats::of(powers(p), powers(p + kLanes));
}

HEXINFER_INLINE PanelFloats load_block(const GroupLayout& layout, const std::byte* floats) {
  PanelFloats block;
  if (!layout.scale_size) return PanelFloats::of(all(1), all(1));
  with_float_type(layout.scale_type, [&]<typename T>(T) __attribute__((always_inline)) {
    block = PanelFloats::load(reinterpret_cast<const T*>(floats));
  });
  return block;
}

// out[group] = of_blocks[its block] * of_group(where its bytes begin)
template <typename OfGroup>
HEXINFER_INLINE void two_levels(const Chunk& chunk, const std::byte* of_blocks, OfGroup of_group,
                                float* out) {
  const GroupLayout& layout = chunk.layout;
  const Index end = chunk.count(layout.group_shift) * kPanel;
  const Index span = kPanel << (layout.block_shift - layout.group_shift);
  // One block of eight groups, as in Q4_K, gets a loop that the compiler can unroll.
  if (end == span && span == kChunkSlices * kPanel) {
    const PanelFloats block = load_block(layout, of_blocks);
    for (Index i = 0; i < kChunkSlices * kPanel; i += kPanel) (block * of_group(i)).store(out + i);
    return;
  }
  for (Index first = 0; first < end; first += span, of_blocks += kPanel * layout.scale_size) {
    const PanelFloats block = load_block(layout, of_blocks);
    for (Index i = first; i < least(end, first + span); i += kPanel)
      (block * of_group(i)).store(out + i);
  }
}

HEXINFER_INLINE void one_level(const Chunk& chunk, const std::byte* floats, float* out) {
  const Index end = chunk.count(chunk.layout.group_shift) * kPanel;
  with_float_type(chunk.layout.scale_type, [&]<typename T>(T) __attribute__((always_inline)) {
    for (Index i = 0; i < end; i += kPanel)
      PanelFloats::load(reinterpret_cast<const T*>(floats) + i).store(out + i);
  });
}

HEXINFER_INLINE void decode_scales(const Chunk& chunk, ChunkScales& out) {
  const std::byte* header = chunk.header();
  const ChunkHeader& places = chunk.places();
  const auto* small = reinterpret_cast<const std::uint8_t*>(header + places.subscales);
  const auto as = [&]<typename T>(T) {
    return [=](Index i) { return PanelFloats::load(reinterpret_cast<const T*>(small) + i); };
  };
  switch (chunk.layout.subscales) {
    case Subscales::none:
      one_level(chunk, header, out.scales);
      break;
    case Subscales::int8:
      two_levels(chunk, header, as(std::int8_t{}), out.scales);
      break;
    case Subscales::e4m3:
      two_levels(chunk, header, as(E4M3{}), out.scales);
      break;
    case Subscales::e8m0:
      two_levels(chunk, header, [=](Index i) { return load_e8m0(small + i); }, out.scales);
  }

  if (chunk.layout.offsets == Offsets::none) return;
  const auto* counts = reinterpret_cast<const std::uint8_t*>(header + places.subminimums);
  const auto count = [=](Index i) { return PanelFloats::load(counts + i); };
  if (chunk.layout.offsets == Offsets::zero_points) {
    for (Index i = 0; i < chunk.count(chunk.layout.group_shift) * kPanel; i += kPanel)
      (PanelFloats::load(out.scales + i) * count(i)).store(out.offsets + i);
  } else if (chunk.layout.has_subminimums) {
    two_levels(chunk, header + places.minimums, count, out.offsets);
  } else {
    one_level(chunk, header + places.minimums, out.offsets);
  }
}

}  // namespace
}  // namespace hexinfer

// A slice's codes, packed and unpacked.
//
// Unpacked, they are bytes [kSlice / kCodeRun][kPanel][kCodeRun], thought of as eight lines.
// Packed, each code is split over planes of 8, 4, 2 or 1 bits, the low bits first, and a plane's
// byte holds that place of successive lines. So shifts and masks unpack them, at any vector width.
#pragma once

#include "kernels/groups/chunks.h"
#include "kernels/math.h"

#include HEXINFER_GROUPS_HEADER

namespace hexinfer {
namespace {

constexpr Index kSliceCodes = kSlice * kPanel;
constexpr Index kLine = kSliceCodes / 8;

constexpr Index code_place(Index input, Index channel) {
  return (input / kCodeRun * kPanel + channel) * kCodeRun + input % kCodeRun;
}

// Bits are the sum of one plane's width or two.
constexpr int low_plane(int bits) { return bits == 3 ? 2 : bits == 5 || bits == 6 ? 4 : bits; }

// An ISA whose products are signed flips the top bit of values that fill a byte. It has those
// stored flipped, packed or unpacked, so that the compiler drops both flips.
template <typename Vector>
HEXINFER_INLINE Vector flip_for_isa(const Vector& bytes) {
  if constexpr (requires { bytes.flipped(); }) return bytes.flipped();
  return bytes;
}

inline void flip_for_isa(std::uint8_t* bytes, Index count) {
  for (Index i = 0; i < count; i += Codes::kCount)
    flip_for_isa(Codes::load(bytes + i)).store(bytes + i);
}

template <int ValueBits>
struct UnpackedSlice {
  const std::uint8_t* values;

  HEXINFER_INLINE Codes operator()(Index place) const {
    const Codes stored = Codes::load(values + place);
    return ValueBits == 8 ? flip_for_isa(stored) : stored;
  }
};

template <int Bits, bool Table>
struct PackedSlice {
  const std::uint8_t* planes;
  const std::uint8_t* table;

  // The vector of values from `place` on. It is meant for places that the compiler knows.
  HEXINFER_INLINE Codes operator()(Index place) const {
    constexpr int low = low_plane(Bits);
    const Codes codes = field(planes, place, low, 0);
    if constexpr (Table) return codes.look_up(table);
    if constexpr (Bits > low) return codes | field(planes + low * kLine, place, Bits - low, low);
    return codes;
  }

  static HEXINFER_INLINE Codes field(const std::uint8_t* plane, Index place, int width, int to) {
    const int first_bit = int(place / kLine) * width;
    const Codes bytes = Codes::load(plane + first_bit / 8 * kLine + place % kLine);
    return width == 8 ? flip_for_isa(bytes) : bytes.field(first_bit % 8, width, to);
  }
};

template <bool Value>
struct Flag {
  static constexpr bool value = Value;
};

// Calls `body(Count<bits>, Flag<has a table>)`.
template <typename Body>
HEXINFER_INLINE void with_packing(const GroupLayout& layout, Body body) {
  if (layout.has_table) return body(Count<4>{}, Flag<true>{});
  if (layout.bits == 4) return body(Count<4>{}, Flag<false>{});
  if (layout.bits == 6) return body(Count<6>{}, Flag<false>{});
  if (layout.bits == 8) return body(Count<8>{}, Flag<false>{});
  if (layout.bits == 5) return body(Count<5>{}, Flag<false>{});
  if (layout.bits == 3) return body(Count<3>{}, Flag<false>{});
  body(Count<2>{}, Flag<false>{});
}

// values[slices][kSliceCodes]. It is one of the fetcher's passes, if there is one.
inline void unpack(const Chunk& chunk, ChunkFetcher* ahead, std::uint8_t* __restrict values) {
  with_packing(chunk.layout, [&](auto bits, auto table) {
    const bool whole = bits.value == 8 || (table.value && chunk.layout.value_bits == 8);
    SliceCursor codes(chunk);
    for (Index slice = 0; slice < chunk.slices; ++slice, codes.advance()) {
      const PackedSlice<bits.value, table.value> packed = {codes.get(), chunk.layout.table};
      if (ahead) ahead->advance();
      for (Index first = 0; first < kLine; first += Codes::kCount) {
        const decltype(packed) column = {packed.planes + first, packed.table};
        Codes lines[8];
        HEXINFER_UNROLL
        for (Index line = 0; line < 8; ++line) lines[line] = column(line * kLine);
        HEXINFER_UNROLL
        for (Index line = 0; line < 8; ++line)
          (whole ? flip_for_isa(lines[line]) : lines[line])
              .store(values + slice * kSliceCodes + line * kLine + first);
      }
    }
  });
}

// The planes start as zeros.
inline void pack_slice(const std::uint8_t* codes, int bits, std::uint8_t* planes) {
  const auto fill = [&](std::uint8_t* plane, int from, int width) {
    for (int line = 0; width && line < 8; ++line) {
      for (Index first = 0; first < kLine; first += Codes::kCount) {
        std::uint8_t* bytes = plane + line * width / 8 * kLine + first;
        const Codes whole = Codes::load(codes + line * kLine + first);
        (Codes::load(bytes) | whole.field(from, width, line * width % 8)).store(bytes);
      }
    }
  };
  const int low = low_plane(bits);
  fill(planes, 0, low);
  fill(planes + low * kLine, low, bits - low);
}

}  // namespace
}  // namespace hexinfer

// Rows times one chunk of a grouped panel, on the vector units.
//
// The ISA sums each 16 or 32 products exactly. Those sums are scaled and added to the totals in
// order, by the same float operations everywhere, so no bit depends on the ISA or on the batch.
#pragma once

#include "kernels/groups/codes.h"
#include "kernels/groups/scales.h"

namespace hexinfer {
namespace {

template <bool HasOffsets, typename Vector, typename Input>
HEXINFER_INLINE Vector add_group(const Vector& total, const Vector& sums, const Input& input,
                                 const Vector& scale, const Vector& offset) {
  if constexpr (HasOffsets) return fma(input.sum, offset, fma(sums * input.scale, scale, total));
  return fma(fma(input.scale, sums, Vector::all(input.sum)), scale, total);
}

// One chunk of some rows, and where their results go.
struct ChunkRows {
  const std::byte* rows;
  float* totals;
  const ChunkScales& scales;
  int group_shift;
  bool has_offsets;
};

template <int Rows, int Inputs, int ValueBits, typename Slice>
HEXINFER_INLINE void multiply_slice(const ChunkRows& at, Index slice, const Slice& values) {
  constexpr Index stride = kInt8ChunkBytes<Inputs>;
  HEXINFER_UNROLL
  for (Index part = 0; part < kSlice; part += Inputs) {
    const Index input = slice * kSlice + part, group = (input >> at.group_shift) * kPanel;
    const std::byte* records = at.rows + kChunk + std::size_t(input) / Inputs * sizeof(InputGroup);
    const auto add =
        [&]<typename Vector>(auto offsets, Index channel, const Vector(&sums)[Rows])
            __attribute__((always_inline)) {
              const Vector scale = Vector::load(at.scales.scales + group + channel);
              const Vector offset =
                  offsets.value ? Vector::load(at.scales.offsets + group + channel) : scale;
              HEXINFER_UNROLL
              for (int row = 0; row < Rows; ++row) {
                float* total = at.totals + row * kPanel + channel;
                const auto& record = *reinterpret_cast<const InputGroup*>(records + row * stride);
                add_group<offsets.value>(Vector::load(total), sums[row], record, scale, offset)
                    .store(total);
              }
            };
    group_tile<Rows, Inputs, ValueBits>(
        reinterpret_cast<const std::int8_t*>(at.rows) + input, stride,
        [&](Index place) __attribute__((always_inline)) { return values(part * kPanel + place); },
        [&](Index channel, const auto& sums) __attribute__((always_inline)) {
          at.has_offsets ? add(Flag<true>{}, channel, sums) : add(Flag<false>{}, channel, sums);
        });
  }
}

// Calls `body(Count<bits>)`, with the fewest bits that hold the values and that the ISA tells
// apart.
template <typename Body>
HEXINFER_INLINE void with_value_bits(int bits, Body body) {
  if (bits <= 4) return body(Count<tile_value_bits(4)>{});
  if (bits == 5) return body(Count<tile_value_bits(5)>{});
  if (bits == 6) return body(Count<tile_value_bits(6)>{});
  body(Count<8>{});
}

// One row is bound by memory, and unpacks the codes in registers.
template <int Inputs, int ValueBits, int Bits, bool Table>
void multiply_packed(const ChunkRows& rows, Index, const Chunk& chunk) {
  const ChunkRows at = rows;
  ChunkFetcher ahead(chunk, 1);
  const std::uint8_t* table = chunk.layout.table;
  SliceCursor codes(chunk);
  for (Index slice = 0, end = chunk.slices; slice < end; ++slice, codes.advance()) {
    ahead.fetch(codes, Bits);
    multiply_slice<1, Inputs, ValueBits>(at, slice, PackedSlice<Bits, Table>{codes.get(), table});
  }
}

using ChunkKernel = void (*)(const ChunkRows&, Index rows, const Chunk&);

template <int Inputs>
ChunkKernel one_row_kernel(const GroupLayout& layout) {
  ChunkKernel kernel = multiply_packed<Inputs, 8, 4, true>;
  with_packing(layout, [&](auto bits, auto table) {
    if constexpr (!table.value)
      kernel = multiply_packed<Inputs, tile_value_bits(bits.value), bits.value, false>;
    else if (layout.value_bits <= 5)
      kernel = multiply_packed<Inputs, tile_value_bits(5), 4, true>;
  });
  return kernel;
}

template <int Rows, int Inputs, int ValueBits>
__attribute__((noinline)) void multiply_tile(const ChunkRows at, const std::uint8_t* values,
                                             Index slices, ChunkFetcher& ahead) {
  for (Index slice = 0; slice < slices; ++slice) {
    ahead.advance();
    multiply_slice<Rows, Inputs, ValueBits>(at, slice,
                                            UnpackedSlice<ValueBits>{values + slice * kSliceCodes});
  }
}

// Whole tiles, and then ever smaller ones for the rows that are left.
template <int Rows, int Inputs, int ValueBits>
void multiply_tiles_of(ChunkRows at, Index rows, const std::uint8_t* values, Index slices,
                       ChunkFetcher& ahead) {
  for (; rows >= Rows; rows -= Rows) {
    multiply_tile<Rows, Inputs, ValueBits>(at, values, slices, ahead);
    at.rows += Rows * kInt8ChunkBytes<Inputs>, at.totals += Rows * kPanel;
  }
  if constexpr (Rows > 1)
    multiply_tiles_of<Rows / 2, Inputs, ValueBits>(at, rows, values, slices, ahead);
}

// Several rows share the codes, unpacked into the nearest cache.
template <int Inputs>
void multiply_rows(const ChunkRows& at, Index rows, const Chunk& chunk) {
  alignas(64) std::uint8_t values[kChunkSlices * kSliceCodes];
  ChunkFetcher ahead(chunk, 1 + most(1, rows / kGroupRows));
  unpack(chunk, &ahead, values);
  with_value_bits(chunk.layout.value_bits, [&](auto bits) {
    multiply_tiles_of<kGroupRows, Inputs, bits.value>(at, rows, values, chunk.slices, ahead);
  });
}

}  // namespace
}  // namespace hexinfer

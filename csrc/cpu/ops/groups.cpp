#include "ops/groups.h"

#include <bit>
#include <map>

namespace hexinfer {
namespace {

template <typename T>
T chosen(const std::optional<std::string>& name, const std::map<std::string, T>& known, T none) {
  require(!name || known.contains(*name), "A group format cannot have ", name.value_or(""), ".");
  return name ? known.at(*name) : none;
}

int checked_shift(Index span) {
  require(span >= 16 && span <= kChunk && std::has_single_bit(std::uint64_t(span)),
          "A group or block must be a power of two from 16 to ", kChunk, ", not ", span, ".");
  return std::countr_zero(std::uint64_t(span));
}

// The lowest level becomes 0, so that a small table takes few bits.
void fill_table(const std::vector<int>& levels, GroupLayout& layout) {
  require(levels.size() == 16 && layout.bits == 4, "A table has 16 levels, for 4-bit codes.");
  const auto [low, high] = std::minmax_element(levels.begin(), levels.end());
  require(*low >= -128 && *high <= 127, "A table's levels must fit int8.");
  layout.zero = -*low;
  layout.value_bits = int(std::bit_width(unsigned(*high - *low)));
  if (layout.value_bits == 7) layout.value_bits = 8;  // as with codes, no kernel tells them apart
  for (std::size_t i = 0; i < 16; ++i) layout.table[i] = std::uint8_t(levels[i] - *low);
}

ChunkHeader header_for(const GroupLayout& layout, Index slices) {
  const auto bytes = [&](int shift, Index size) {
    return ceil_div(slices * kSlice, Index{1} << shift) * kPanel * size;
  };
  const Index floats = bytes(layout.block_shift, layout.scale_size);
  const Index small = bytes(layout.group_shift, 1);
  ChunkHeader header = {floats, floats, 0, 0};
  if (layout.offsets == Offsets::minimums) header.subscales += floats;
  header.subminimums = header.subscales + (layout.subscales == Subscales::none ? 0 : small);
  header.bytes = header.subminimums + (layout.has_subminimums ? small : 0);
  return header;
}

bool is_intel() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

// The tests' build takes the order that this processor does not, so that both are tested anywhere.
#ifdef HEXINFER_OTHER_SLICE_ORDER
constexpr bool kOtherOrder = true;
#else
constexpr bool kOtherOrder = false;
#endif

void place_slices(GroupLayout& layout) {
  layout.slice_step = layout.slice_bytes, layout.chunk_step = kChunkSlices * layout.slice_bytes;
  if (is_intel() == kOtherOrder) return;
  layout.chunk_step = layout.slice_bytes;
  layout.slice_step = layout.slices / kChunkSlices * layout.slice_bytes;
  layout.longer_end = layout.slices % kChunkSlices * (layout.slice_step + layout.slice_bytes);
}

}  // namespace

GroupLayout checked_layout(const GroupFormat& format, Index inputs) {
  GroupLayout layout = {};
  layout.bits = layout.value_bits = format.bits, layout.zero = format.zero;
  layout.has_table = !format.levels.empty(), layout.fp8 = format.fp8;
  layout.group_shift = checked_shift(format.group),
  layout.block_shift = checked_shift(format.block);
  layout.scale_type = chosen<Type>(
      format.scales, {{"float32", Type::f32}, {"float16", Type::f16}, {"bfloat16", Type::bf16}},
      Type::f32);
  layout.scale_size = format.scales ? size_of(layout.scale_type) : 0;
  layout.subscales = chosen<Subscales>(
      format.subscales,
      {{"int8", Subscales::int8}, {"e4m3", Subscales::e4m3}, {"e8m0", Subscales::e8m0}},
      Subscales::none);
  layout.offsets = chosen<Offsets>(
      format.offsets, {{"minimums", Offsets::minimums}, {"zero points", Offsets::zero_points}},
      Offsets::none);
  layout.has_subminimums =
      layout.offsets == Offsets::zero_points || (format.offsets && format.subscales);
  if (layout.has_table) fill_table(format.levels, layout);
  require(format.bits >= 2 && format.bits <= 8 && format.bits != 7, "Codes cannot have ",
          format.bits, " bits.");
  require(format.subscales ? format.block >= format.group
                           : format.scales && format.block == format.group,
          "A group format needs a scale for each group.");
  require(!format.offsets || (format.scales && layout.zero == 0 && !format.fp8),
          "Offsets go with scales and plain codes.");
  require(!format.fp8 || (format.bits == 8 && format.group >= kSlice),
          "FP8 codes have 8 bits, in groups of at least ", kSlice, ".");

  layout.inputs = inputs, layout.slices = ceil_div(inputs, kSlice);
  layout.chunks = ceil_div(inputs, kChunk);
  layout.header = header_for(layout, kChunkSlices);
  layout.last_header = header_for(layout, layout.slices % kChunkSlices);
  layout.slice_bytes = kSlice * kPanel * layout.bits / 8;
  place_slices(layout);
  layout.headers_at = layout.slices * layout.slice_bytes;
  layout.panel_bytes = layout.headers_at + layout.slices / kChunkSlices * layout.header.bytes +
                       layout.last_header.bytes;
  return layout;
}

Index chunk_bytes(const InputScheme& scheme) {
  if (scheme.format == RowFormat::float_chunks) return kFloatChunkBytes;
  return scheme.group == kSlice ? kInt8ChunkBytes<32> : kInt8ChunkBytes<16>;
}

InputScheme grouped_input_scheme(const GroupLayout& layout, Index rotation,
                                 const std::int32_t* order) {
  InputScheme scheme = {};
  scheme.format = layout.fp8 ? RowFormat::float_chunks : RowFormat::int8_chunks;
  scheme.rotation = rotation, scheme.order = order;
  scheme.group = std::min(kSlice, Index{1} << layout.group_shift);
  scheme.sum_factor = layout.offsets == Offsets::none ? float(-layout.zero) : -1;
  return scheme;
}

ByteRows checked_rows(const char* name, const Tensor& tensor, Index rows, Index columns,
                      Type type) {
  tensor.expect(name, {rows, columns}, {type});
  return {tensor.data, tensor.byte_stride(0)};
}

}  // namespace hexinfer

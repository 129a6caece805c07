#include "ops/matmul.h"

#include <tuple>
#include <utility>

namespace hexinfer {
namespace {

// A block of prepared rows stays in L2 while the panels stream past it.
constexpr Index kBlockBytes = 192 << 10;
// Grouped weights are unpacked once for each block, whose totals stay in L1.
constexpr Index kGroupedBlockRows = 96;
constexpr Index kGroupedStripRows = 16;

auto fields(const InputScheme& s) {
  return std::tie(s.format, s.rotation, s.dynamic, s.symmetric, s.scale, s.zero_point, s.order,
                  s.group, s.sum_factor);
}

bool in_chunks(const InputScheme& scheme) { return scheme.group > 0; }

}  // namespace

Matmul::Matmul(const Kernels& isa, std::vector<Layer> layers, std::optional<Activation> gate)
    : kernels_(isa), gate_(gate) {
  require(!layers.empty(), "A linear op needs at least one layer.");
  require(!gate || (layers.size() == 2 && layers[0].outputs == layers[1].outputs),
          "A gated op needs two layers of one shape.");
  for (Layer& layer : layers) {
    const bool is_up = gate && !parts_.empty();
    const Panels panels = layer.checked_panels();
    Part& part = parts_.emplace_back(Part{std::move(layer), panels, 0, outputs_, panels_});
    require(part.layer.inputs == inputs(), "Layers that share an input must have its width.");
    InputScheme scheme = part.layer.input_scheme(panels.type);
    if (is_paired(isa, panels.type)) scheme.format = RowFormat::bfloats;
    part.input = input_for(scheme, bool(part.layer.matmul));
    library_ |= bool(part.layer.matmul);
    if (is_up) continue;
    outputs_ += part.layer.outputs;
    panels_ += part.layer.panel_count();
  }
}

Index Matmul::work_bytes(Index block_rows) const {
  return 2 * kFloat * std::max(round_up(inputs(), kSlice), block_rows * kPanel);
}

Index Matmul::block_rows(Index rows) const {
  const Input& input = inputs_[0];
  const auto blocks_of = [&](Index block_bytes, Index tile_rows, Index least_tiles) {
    const Index blocks = ceil_div(rows * input.stride, block_bytes);
    return std::max(round_up(ceil_div(rows, blocks), tile_rows), least_tiles * tile_rows);
  };
  if (in_chunks(input.scheme))
    return blocks_of(kGroupedBlockRows * input.stride, kGroupedStripRows, 1);
  const MatrixUnit* unit = matrix_unit_for(input, rows);
  return unit ? blocks_of(unit->block_bytes, unit->tile_rows, 1)
              : blocks_of(kBlockBytes, kernels_.tile_rows, 4);
}

void Matmul::prepare(const float* x, const Norm& norm, const Rows& rows, Index row, float* work,
                     std::span<const float> extremes) const {
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const Input& input = inputs_[i];
    std::byte* values = rows.scratch + input_at(i, rows.count);
    std::byte* out = values + row * input.stride;
    if (in_chunks(input.scheme)) {
      kernels_.groups->prepare(x, inputs(), norm, input.scheme, work, out,
                               rows.count * input.stride);
      continue;
    }
    InputScheme scheme = input.scheme;
    if (!extremes.empty()) {
      const RowScale whole = kernels_.choose_scale(extremes.data(), Index(extremes.size()), scheme);
      scheme.dynamic = false, scheme.scale = whole.scale, scheme.zero_point = whole.offset;
    }
    auto* scales = reinterpret_cast<RowScale*>(values + values_bytes(input, rows.count));
    kernels_.prepare(x, inputs(), norm, scheme, work, out, scales + row);
  }
}

void Matmul::call_library(Index layer, const Rows& rows) const {
  const Part& part = parts_[std::size_t(layer)];
  const LibraryMatmul* matmul = part.layer.matmul.get();
  if (!matmul) return;
  const char* error =
      matmul->multiply(matmul, rows.scratch + input_at(part.input, rows.count), rows.count,
                       rows.scratch + products_at(std::size_t(layer), rows.count));
  if (error) refuse("The linear backend failed: ", error, ". Run with --linear-backend native.");
}

void Matmul::multiply(const Rows& rows, Index panel, Index first_row, Index end_row,
                      const Output& out, float* work) const {
  const Part* part = parts_.data();
  while (panel >= part->first_panel + part->layer.panel_count()) ++part;
  panel -= part->first_panel;
  LinearArgs args = {
      .main = factor(*part, rows),
      .up = gate_ ? factor(parts_[1], rows) : Factor{},
      .gated = bool(gate_),
      .activation = gate_.value_or(Activation::silu),
      .padded_inputs = part->layer.padded_inputs(),
      .outputs = part->layer.outputs,
      .out = out.data + part->first_column,
      .residual = out.residual ? out.residual + part->first_column : nullptr,
      .out_stride = out.stride,
      .residual_stride = out.residual_stride,
  };
  const MatrixUnit* unit = matrix_unit_for(inputs_[part->input], rows.count);
  if (gate_ && unit != matrix_unit_for(inputs_[parts_[1].input], rows.count)) unit = nullptr;
  for (Factor* each : {&args.main, &args.up}) {
    if (each->panels.groups) {
      kernels_.groups->multiply(*each, panel, first_row, end_row - first_row, work);
    } else if (!unit && is_paired(kernels_, each->panels.type)) {  // gate and up differ in type
      LinearArgs alone = args;
      alone.main = *each, alone.out = work;
      kernels_.bfloat16_unit->matmuls.sums(alone, panel, first_row, end_row);
    } else {
      continue;
    }
    each->totals = std::exchange(work, work + (end_row - first_row) * kPanel);
  }
  const Matmuls& matmuls = unit ? unit->matmuls : kernels_.matmuls;
  (out.sums ? matmuls.sums : matmuls.linear)(args, panel, first_row, end_row);
}

std::size_t Matmul::input_for(const InputScheme& scheme, bool dense) {
  const Index element = scheme.format == RowFormat::floats    ? kFloat
                        : scheme.format == RowFormat::bfloats ? size_of(Type::bf16)
                        : scheme.format == RowFormat::int8    ? kernels_.int8_input_bytes
                                                              : 1;
  Index stride = round_up(inputs(), kLanes) * element;
  // An odd number of cache lines, so that a tile's rows do not compete for one set of the cache.
  if (!dense) stride = (ceil_div(stride, kCacheLine) | 1) * kCacheLine;
  if (in_chunks(scheme)) stride = chunk_bytes(scheme);
  for (std::size_t i = 0; i < inputs_.size(); ++i)
    if (fields(inputs_[i].scheme) == fields(scheme) && inputs_[i].stride == stride) return i;
  inputs_.push_back({scheme, stride});
  return inputs_.size() - 1;
}

const MatrixUnit* Matmul::matrix_unit_for(const Input& input, Index rows) const {
  if (input.scheme.format == RowFormat::bfloats) return kernels_.bfloat16_unit;
  const MatrixUnit* unit = kernels_.matrix_unit;
  const bool suits = unit && rows >= unit->least_rows && input.scheme.format == RowFormat::int8;
  return suits ? unit : nullptr;
}

Factor Matmul::factor(const Part& part, const Rows& rows) const {
  const Input& input = inputs_[part.input];
  const std::byte* values = rows.scratch + input_at(part.input, rows.count);
  const LibraryMatmul* matmul = part.layer.matmul.get();
  const auto index = std::size_t(&part - parts_.data());
  return {part.panels,
          values,
          input.stride,
          reinterpret_cast<const RowScale*>(values + values_bytes(input, rows.count)),
          matmul ? rows.scratch + products_at(index, rows.count) : nullptr,
          matmul ? matmul->outputs : 0,
          rows.count * input.stride};
}

Index Matmul::values_bytes(const Input& input, Index rows) const {
  if (in_chunks(input.scheme)) rows = rows * ceil_div(inputs(), kChunk);
  return round_up(rows * input.stride, kCacheLine);
}

Index Matmul::input_at(std::size_t input, Index rows) const {
  Index at = 0;
  for (const Input& before : std::span(inputs_).first(input))
    at += values_bytes(before, rows) + round_up(rows * Index{sizeof(RowScale)}, kCacheLine);
  return at;
}

Index Matmul::products_at(std::size_t part, Index rows) const {
  Index at = input_at(inputs_.size(), rows);
  for (const Part& before : std::span(parts_).first(part))
    if (before.layer.matmul)
      at += round_up(rows * before.layer.matmul->outputs * kFloat, kCacheLine);
  return at;
}

}  // namespace hexinfer

// Linear layers: rows[M][K] x panels[N / 32][K][32].
//
// One call takes one panel through a block of rows, a register tile at a time. The panel stays in
// the near caches meanwhile, and each tile fetches its share of the next one from memory.
#pragma once

#include "kernels/float_tile.h"
#include "kernels/quantize.h"
#ifdef HEXINFER_MATRIX_UNIT
#include "kernels/strips.h"
#endif

namespace hexinfer {
namespace {

template <typename T>
void quantize_input(const float* row, Index count, std::byte* out, RowScale& scale) {
  quantize(row, count, scale, reinterpret_cast<T*>(out));
  if constexpr (T(-1) > 0) scale.offset += 128;
}

// Norms one input row, and writes it in the scheme's format, padded to whole vectors.
void prepare(const float* x, Index inputs, const Norm& norm, const InputScheme& scheme, float* work,
             std::byte* out, RowScale* scale) {
  const Index count = padded(inputs, kLanes);
  float* row = scheme.format == RowFormat::floats ? reinterpret_cast<float*>(out) : work;
  all(0).store(row + count - kLanes);
  if (norm.weight)
    rms_norm(x, inputs, norm, row);
  else
    __builtin_memcpy(row, x, std::size_t(inputs) * sizeof(float));
  if (scheme.format == RowFormat::floats) return;
#ifdef HEXINFER_MATRIX_UNIT
  if (scheme.format == RowFormat::bfloats) return round_row(row, inputs, out);
#endif
  rotate(row, count, scheme.rotation);
  *scale = choose_scale(row, count, scheme);
  if (scheme.format == RowFormat::int8)
    quantize_input<Int8Input>(row, count, out, *scale);
  else
    quantize_input<std::uint8_t>(row, count, out, *scale);
#ifdef HEXINFER_PAIRED_INT8
  if (scheme.format == RowFormat::int8)
    scale->terms = row_terms(reinterpret_cast<const Int8Input*>(out), count);
#endif
}

// Where one register tile lies, and which of its panel's tiles it is.
struct Tile {
  Index panel, first_row, rows;
  Index number, tiles;
};

constexpr Index kReadAhead = 4096;

// Each tile of a panel fetches its share of the next one. A lone tile is bound by memory, and does
// better fetching just ahead of itself. The prefetcher is to advance once for each `chunk` inputs.
HEXINFER_INLINE Prefetcher prefetcher(const Panels& panels, Index inputs, Index weight_size,
                                      const Tile& tile, Index chunk = kLanes) {
  const Index chunk_lines = chunk * kPanel * weight_size / 64;
  const Index lines = (chunk_lines + tile.tiles - 1) / tile.tiles;
  if (tile.number * lines >= chunk_lines) return {};
  const Index share = panels.stride + tile.number * lines * 64 * (inputs / chunk);
  const Index offset = tile.panel * panels.stride + (tile.tiles == 1 ? kReadAhead : share);
  return {reinterpret_cast<std::uintptr_t>(panels.values) + std::uintptr_t(offset), lines};
}

HEXINFER_INLINE void prefetch_scales(const Panels& panels, Index panel) {
  for (Index first = panel * kPanel; first < (panel + 1) * kPanel; first += kLanes) {
    __builtin_prefetch(panels.scales + first);
    __builtin_prefetch(panels.sums + first);
  }
}

HEXINFER_INLINE void prefetch_outputs(const LinearArgs& args, Index panel, Index row) {
  const Index end_column = least(args.outputs, (panel + 1) * kPanel);
  for (Index column = panel * kPanel; column < end_column; column += kLanes)
    __builtin_prefetch(args.out + row * args.out_stride + column, 1);
}

// Takes the input's offset out of one row's sums, in the 16 channels from `channel` on.
HEXINFER_INLINE void centre(const std::int32_t* sums, RowScale input, const Panels& panels,
                            Index channel, std::int32_t* exact) {
  // Unsigned, because only the difference is sure to fit.
  HEXINFER_ROLLED
  for (Index i = 0; i < kLanes; ++i) {
    const auto shift = std::uint32_t(input.offset) * std::uint32_t(panels.sums[channel + i]);
    exact[i] = std::int32_t(std::uint32_t(sums[i]) - shift);
  }
}

HEXINFER_INLINE FP32Vec16 scaled(const std::int32_t* exact, float input_scale, const Panels& panels,
                                 Index channel) {
  const FP32Vec16 scale = all(input_scale) * FP32Vec16::load(panels.scales + channel);
  return FP32Vec16::load(exact) * scale;
}

// What those sums stand for.
HEXINFER_INLINE FP32Vec16 dequantize(const std::int32_t* sums, RowScale input, const Panels& panels,
                                     Index channel) {
  alignas(64) std::int32_t exact[kLanes];
  centre(sums, input, panels, channel, exact);
  return scaled(exact, input.scale, panels, channel);
}

HEXINFER_INLINE void write_output(const LinearArgs& args, FP32Vec16 y, Index row, Index column) {
  const Index count = args.outputs - column;
  if (args.residual) y = y + load(args.residual + row * args.residual_stride + column, count);
  store(y, args.out + row * args.out_stride + column, count);
}

struct TileSums {
  const std::int32_t* values;
  Index stride;
};

// A library's if it has made them, and else ours, in own[kTileRows][kPanel].
HEXINFER_INLINE TileSums tile_sums(const Factor& factor, Index inputs, const Tile& tile,
                                   std::int32_t* own) {
  if (factor.products) {
    const auto* sums = reinterpret_cast<const std::int32_t*>(factor.products);
    return {sums + tile.first_row * factor.product_stride + tile.panel * kPanel,
            factor.product_stride};
  }
  const Panels& panels = factor.panels;
  const auto* rows =
      reinterpret_cast<const Int8Input*>(factor.rows + tile.first_row * factor.row_stride);
  const auto* panel =
      reinterpret_cast<const std::int8_t*>(panels.values + tile.panel * panels.stride);
  const Index stride = factor.row_stride / Index{sizeof(Int8Input)};
  const Prefetcher ahead = prefetcher(panels, inputs, 1, tile);
#ifdef HEXINFER_PAIRED_INT8
  if (factor.terms) {
    with_count<kPairedRows>(tile.rows, [&](auto height) {
      paired_tile<height.value>(rows, stride, factor.row_scales + tile.first_row, panel,
                                factor.terms, inputs, own, ahead);
    });
    return {own, kPanel};
  }
#endif
  with_count<kTileRows>(tile.rows, [&](auto height) {
    int8_tile<height.value>(rows, stride, panel, inputs, own, ahead);
  });
  return {own, kPanel};
}

inline void int8_values(const Factor& factor, Index inputs, const Tile& tile, float* values) {
  alignas(64) std::int32_t own[kTileRows * kPanel];
  const TileSums sums = tile_sums(factor, inputs, tile, own);
  for (Index row = 0; row < tile.rows; ++row) {
    const RowScale input = factor.row_scales[tile.first_row + row];
    for (Index first = 0; first < kPanel; first += kLanes)
      dequantize(sums.values + row * sums.stride + first, input, factor.panels,
                 tile.panel * kPanel + first)
          .store(values + row * kPanel + first);
  }
}

inline void float_values(const Factor& factor, Index inputs, const Tile& tile, float* values) {
  const Panels& panels = factor.panels;
  if (factor.products) {
    const float* sums = reinterpret_cast<const float*>(factor.products) + tile.panel * kPanel;
    for (Index row = 0; row < tile.rows; ++row)
      __builtin_memcpy(values + row * kPanel, sums + (tile.first_row + row) * factor.product_stride,
                       kPanel * sizeof(float));
    return;
  }
  with_float_type(panels.type, [&]<typename W>(W) {
    const auto* rows =
        reinterpret_cast<const float*>(factor.rows + tile.first_row * factor.row_stride);
    const auto* panel = reinterpret_cast<const W*>(panels.values + tile.panel * panels.stride);
    float_matmul(tile.rows, rows, factor.row_stride / Index{sizeof(float)}, panel, inputs, values,
                 kPanel, prefetcher(panels, inputs, sizeof(W), tile));
  });
}

// values[rows][kPanel] = one layer's output.
inline void layer_values(const Factor& factor, Index inputs, const Tile& tile, float* values) {
  const Panels& panels = factor.panels;
  if (panels.type == Type::i8) {
    prefetch_scales(panels, tile.panel);
    int8_values(factor, inputs, tile, values);
  } else if (factor.totals) {
    const float* totals = factor.totals + tile.number * kTileRows * kPanel;
    for (Index i = 0; i < tile.rows * kPanel; i += kLanes) load(totals + i).store(values + i);
  } else {
    float_values(factor, inputs, tile, values);
  }
  for (Index i = 0; panels.bias && i < tile.rows * kPanel; i += kLanes) {
    const FP32Vec16 bias = FP32Vec16::load(panels.bias + tile.panel * kPanel + i % kPanel);
    (FP32Vec16::load(values + i) + bias).store(values + i);
  }
}

// One int8 layer with a whole panel goes from its sums to the output in one pass. With few inputs,
// as in an encoder, the passes of the general case would show.
inline void write_int8_tile(const LinearArgs& args, const Tile& tile) {
  const Panels panels = args.main.panels;
  prefetch_scales(panels, tile.panel);
  alignas(64) std::int32_t own[kTileRows * kPanel];
  const TileSums sums = tile_sums(args.main, args.padded_inputs, tile, own);
  for (Index i = 0; i < tile.rows; ++i) {
    const Index row = tile.first_row + i;
    const RowScale input = args.main.row_scales[row];
    float* out = args.out + row * args.out_stride;
    const float* residual = args.residual ? args.residual + row * args.residual_stride : nullptr;
    HEXINFER_UNROLL
    for (Index first = 0; first < kPanel; first += kLanes) {
      const Index column = tile.panel * kPanel + first;
      FP32Vec16 y = dequantize(sums.values + i * sums.stride + first, input, panels, column);
      if (panels.bias) y = y + load(panels.bias + column);
      if (residual) y = y + load(residual + column);
      y.store(out + column);
    }
  }
}

template <Index Height>
void linear_tiles(const LinearArgs& args, Index panel, Index first_row, Index end_row) {
  const Index first_column = panel * kPanel,
              end_column = least(args.outputs, first_column + kPanel);
  Tile tile = {panel, first_row, 0, 0, (end_row - first_row + Height - 1) / Height};
  for (; tile.first_row < end_row; tile.first_row += Height, ++tile.number) {
    tile.rows = least(Height, end_row - tile.first_row);
    for (Index row = tile.first_row; row < tile.first_row + tile.rows; ++row)
      prefetch_outputs(args, panel, row);
    if (!args.gated && args.main.panels.type == Type::i8 && end_column - first_column == kPanel) {
      write_int8_tile(args, tile);
      continue;
    }

    alignas(64) float values[kTileRows * kPanel], up[kTileRows * kPanel];
    layer_values(args.main, args.padded_inputs, tile, values);
    if (args.gated) layer_values(args.up, args.padded_inputs, tile, up);

    for (Index i = 0; i < tile.rows; ++i) {
      for (Index column = first_column; column < end_column; column += kLanes) {
        const Index row = tile.first_row + i, place = i * kPanel + column - first_column;
        FP32Vec16 y = FP32Vec16::load(values + place);
        if (args.gated) y = gate(args.activation, y, FP32Vec16::load(up + place));
        write_output(args, y, row, column);
      }
    }
  }
}

void linear(const LinearArgs& args, Index panel, Index first_row, Index end_row) {
#ifdef HEXINFER_PAIRED_INT8
  constexpr Index kLeastPairedRows = 24;  // a panel's terms cost about as much as a row
  const auto suits = [](const Factor& f) { return f.panels.type == Type::i8 && !f.products; };
  if (end_row - first_row >= kLeastPairedRows && suits(args.main) &&
      (!args.gated || suits(args.up))) {
    LinearArgs paired = args;
    alignas(64) std::int32_t terms[2][kPanel];
    const auto add_terms = [&](Factor& factor, std::int32_t* own) {
      const std::byte* values = factor.panels.values + panel * factor.panels.stride;
      channel_terms(reinterpret_cast<const std::int8_t*>(values), args.padded_inputs, own);
      factor.terms = own;
    };
    add_terms(paired.main, terms[0]);
    if (args.gated) add_terms(paired.up, terms[1]);
    return linear_tiles<kPairedRows>(paired, panel, first_row, end_row);
  }
#endif
  linear_tiles<kTileRows>(args, panel, first_row, end_row);
}

}  // namespace
}  // namespace hexinfer

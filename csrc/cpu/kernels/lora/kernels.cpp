// LoRA's two matmuls. Compiled once for each ISA, like ../kernels.cpp, whose table points here.
//
// Shrinking has too few outputs to fill the lanes of several threads, so its lanes are inputs, and
// one fixed tree sums them. Expanding is the float micro-kernel, over as many inputs as the rank.
#include "kernels/float_tile.h"
#include "kernels/lora/abi.h"

namespace hexinfer {
namespace {

// With few registers a tile gives up ranks for rows, which share the widening of each weight.
constexpr int kShrinkRows = kAccumulators >= 20 ? 4 : kAccumulators >= 12 ? 2 : kAccumulators / 2;
constexpr Index kPanelsAhead = 4;

template <int Rows, int Ranks, typename W>
void shrink_tile(const ShrinkArgs& args, Index first_row, Index first_rank) {
  const float* x = args.x + first_row * args.x_stride;
  const W* a[Ranks];
  FP32Vec16 sums[Rows][Ranks];
  HEXINFER_UNROLL
  for (Index r = 0; r < Ranks; ++r) {
    // Past the last rank it reads that one again, which spares the loop its tests.
    a[r] = reinterpret_cast<const W*>(args.a) + least(first_rank + r, args.ranks - 1) * args.inputs;
    HEXINFER_UNROLL
    for (int row = 0; row < Rows; ++row) sums[row][r] = all(0);
  }
  Prefetcher ahead = {reinterpret_cast<std::uintptr_t>(args.next),
                      first_row || first_rank ? 0 : kShrinkRanks * kLanes * Index{sizeof(W)} / 64};
  const auto add = [&](Index i, Index count) __attribute__((always_inline)) {
    HEXINFER_UNROLL
    for (Index r = 0; r < Ranks; ++r) {
      const FP32Vec16 weights = load(a[r] + i, count);
      HEXINFER_UNROLL
      for (int row = 0; row < Rows; ++row)
        sums[row][r] = fma(load(x + row * args.x_stride + i, count), weights, sums[row][r]);
    }
  };
  Index i = 0;
  for (; i + kLanes <= args.inputs; i += kLanes) ahead.advance(), add(i, kLanes);
  if (i < args.inputs) add(i, args.inputs - i);
  HEXINFER_UNROLL
  for (Index at = 0; at < Rows * Ranks; ++at) {
    const Index row = at / Ranks, r = at % Ranks;
    if (first_rank + r < args.ranks)
      args.out[(first_row + row) * args.out_stride + first_rank + r] = sum_of(sums[row][r]);
  }
}

void shrink(const ShrinkArgs& args) {
  with_float_type(args.type, [&]<typename W>(W) {
    for (Index row = 0; row < args.rows; row += kShrinkRows)
      with_count<kShrinkRows>(least(kShrinkRows, args.rows - row), [&](auto rows) {
        constexpr int kRanks = rows.value * kShrinkRanks <= kAccumulators ? kShrinkRanks : 2;
        for (Index rank = 0; rank < args.ranks; rank += kRanks)
          shrink_tile<rows.value, kRanks, W>(args, row, rank);
      });
  });
}

// terms[rows][kPanel]
template <typename W>
HEXINFER_INLINE void low_rank_terms(const ExpandArgs& args, const AdaptedLayer& layer, Index panel,
                                    Index first_row, Index rows, float* terms) {
  if (layer.rank == 0) return;
  const std::byte* b = layer.b + panel * args.panel_stride;
  const Prefetcher ahead = {
      reinterpret_cast<std::uintptr_t>(b) + std::uintptr_t(kPanelsAhead * args.panel_stride),
      first_row ? 0 : least(layer.rank, kLanes) * kPanel * Index{sizeof(W)} / 64};
  float_matmul(rows, layer.shrunk + first_row * args.shrunk_stride, args.shrunk_stride,
               reinterpret_cast<const W*>(b), layer.rank, terms, kPanel, ahead);
}

// A layer of rank 0 keeps its bits.
HEXINFER_INLINE FP32Vec16 adapted(const AdaptedLayer& layer, Index at, Index count,
                                  const float* terms) {
  const FP32Vec16 base = load(layer.base + at, count);
  return layer.rank ? base + load(terms) : base;
}

template <typename W>
void expand_tile(const ExpandArgs& args, Index panel, Index first_row) {
  const Index rows = least(kTileRows, args.rows - first_row);
  alignas(64) float terms[kTileRows * kPanel], up_terms[kTileRows * kPanel];
  low_rank_terms<W>(args, args.main, panel, first_row, rows, terms);
  low_rank_terms<W>(args, args.up, panel, first_row, rows, up_terms);
  const Index first_column = panel * kPanel, end = least(args.outputs, first_column + kPanel);
  for (Index i = 0; i < rows; ++i) {
    for (Index column = first_column; column < end; column += kLanes) {
      const Index row = first_row + i, count = args.outputs - column;
      const Index at = row * args.base_stride + column, place = i * kPanel + column - first_column;
      FP32Vec16 y = adapted(args.main, at, count, terms + place);
      if (args.gated) y = gate(args.activation, y, adapted(args.up, at, count, up_terms + place));
      store(y, args.out + row * args.out_stride + column, count);
    }
  }
}

void expand(const ExpandArgs& args, Index first_panel, Index end_panel) {
  with_float_type(args.type, [&]<typename W>(W) {
    for (Index row = 0; row < args.rows; row += kTileRows)
      for (Index panel = first_panel; panel < end_panel; ++panel) expand_tile<W>(args, panel, row);
  });
}

}  // namespace

extern const LoraKernels HEXINFER_LORA_TABLE;
constinit const LoraKernels HEXINFER_LORA_TABLE = {.shrink = shrink, .expand = expand};

}  // namespace hexinfer

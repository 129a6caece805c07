// The shapes of AMX's eight tile registers, laid out as the processor reads them.
#pragma once

#include "kernels/abi.h"

namespace hexinfer {
namespace {

constexpr Index kTileHeight = 16;
constexpr Index kTileRowBytes = 64;

// A tile that is not in use has neither rows nor bytes.
struct alignas(64) TileConfig {
  std::uint8_t palette = 1;
  std::uint8_t start_row = 0;
  std::uint8_t reserved[14] = {};
  std::uint16_t row_bytes[16] = {};
  std::uint8_t rows[16] = {};
};
static_assert(sizeof(TileConfig) == 64);

}  // namespace
}  // namespace hexinfer

// The order in which an int8 tile reads its panel. The sums are exact, so any order gives them.
//
// An Intel core reads memory faster from several pages at once than from one page after another.
// A tile that is bound by memory therefore takes several stretches of its panel in turns.
#pragma once

#include "kernels/scalar.h"

namespace hexinfer {
namespace {

constexpr Index kMostStreams = 8;
constexpr Index kLeastStreamBytes = 4096;
constexpr Index kStreamAheadBytes = 1024;
constexpr Index kChunkLines = kLanes * kPanel / 64;

// The inputs in each of the equal stretches.
HEXINFER_INLINE Index stretch_of(Index inputs) {
  HEXINFER_UNROLL
  for (Index streams = kMostStreams; streams > 1; --streams)
    if (inputs % (streams * kLanes) == 0 && inputs * kPanel >= streams * kLeastStreamBytes)
      return inputs / streams;
  return inputs;
}

// Calls `body(first input)` for each kLanes of the inputs, and prefetches.
template <typename Body>
HEXINFER_INLINE void for_each_chunk(const std::int8_t* panel, Index inputs, Prefetcher ahead,
                                    Body body) {
  // Only a tile that has its panel to itself is asked to fetch as much as it reads.
  const bool alone = ahead.lines == kChunkLines;
  const Index stretch = alone && __builtin_cpu_is("intel") ? stretch_of(inputs) : inputs;
  if (stretch == inputs) {
    for (Index chunk = 0; chunk < inputs; chunk += kLanes) ahead.advance(), body(chunk);
    return;
  }
  for (Index first = 0; first < stretch; first += kLanes) {
    // A stream goes on in the same stretch of the next panel, which follows this one.
    const bool ending = first * kPanel + kStreamAheadBytes >= stretch * kPanel;
    const Index lead = kStreamAheadBytes + (ending ? (inputs - stretch) * kPanel : 0);
    for (Index chunk = first; chunk < inputs; chunk += stretch) {
      const auto address = reinterpret_cast<std::uintptr_t>(panel + chunk * kPanel);
      Prefetcher{address + std::uintptr_t(lead), kChunkLines}.advance();
      body(chunk);
    }
  }
}

}  // namespace
}  // namespace hexinfer

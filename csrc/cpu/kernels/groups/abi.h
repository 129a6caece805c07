// Grouped weights, as src/domain/model/groups.py defines them. Plain data only: see ../abi.h.
//
// A slice is 32 inputs of one panel, and a chunk is eight slices. A panel holds its slices' codes,
// and then a header of scales for each chunk. On Intel's cores, which read memory faster from
// several pages at once, the slices lie in eight streams: the first of every chunk, then the second
// and so on. Elsewhere they lie in order.
#pragma once

#include "kernels/abi.h"

namespace hexinfer {

constexpr Index kSlice = 32;
constexpr Index kChunkSlices = 8;
constexpr Index kChunk = kSlice * kChunkSlices;

enum class Subscales { none, int8, e4m3, e8m0 };
enum class Offsets { none, minimums, zero_points };

// Where each [blocks or groups][kPanel] array begins. The scales come first.
struct ChunkHeader {
  Index minimums, subscales, subminimums, bytes;
};

// Kernels multiply by unsigned values: the code, or its entry in `table`. A level is that less
// `zero`.
struct GroupLayout {
  int bits, value_bits, zero;
  bool has_table, fp8;
  std::uint8_t table[16];
  int group_shift, block_shift;  // of the inputs that they hold, as powers of two
  Index scale_size;              // or 0 for none
  Type scale_type;
  Subscales subscales;
  Offsets offsets;
  bool has_subminimums;

  Index inputs, slices, chunks;
  ChunkHeader header, last_header;
  Index slice_bytes, headers_at, panel_bytes;
  // From a slice to the next of its chunk, and to the same one of the next chunk.
  Index slice_step, chunk_step;
  // The streams before this have one slice more, of a last chunk that is not whole.
  Index longer_end;
};

// A prepared row is cut into chunks, and all rows' first chunks lie together. A chunk is floats for
// FP8 weights. For others it is int8, followed by one of these for each 16 or 32 inputs.
struct InputGroup {
  float scale;
  float sum;  // of what the inputs stand for, negated, and times `zero` if there are no offsets
};

template <int Inputs>
constexpr Index kInt8ChunkBytes = kChunk + kChunk / Inputs * sizeof(InputGroup);
constexpr Index kFloatChunkBytes = kChunk * sizeof(float) + 64;

struct ByteRows {
  std::byte* data;  // or null
  Index stride;
};

// Each has a row for each output, as in src/ports/ops/groups.py.
struct GroupTensors {
  ByteRows codes, scales, minimums, subscales, subminimums;
  Index outputs;
};

struct QuantizeArgs {
  ByteRows values;
  Type type;
  Index inputs, rotation;
  int bits;
  const float* reaches;  // kLanes of them
  GroupTensors into;
};

struct GroupKernels {
  void (*pack)(const GroupTensors&, const Panels&, Index panel);
  void (*read_row)(const Panels&, Index channel, float* out);
  // work: 2 x inputs, each padded to slices
  void (*prepare)(const float* x, Index inputs, const Norm&, const InputScheme&, float* work,
                  std::byte* out, Index chunk_stride);
  // totals[rows][kPanel] = rows x one panel
  void (*multiply)(const Factor&, Index panel, Index first_row, Index rows, float* totals);

  // Each takes one row. work: inputs, padded to chunks
  void (*search)(const QuantizeArgs&, Index row, float* work);
  void (*round_to_fp8)(const QuantizeArgs&, Index row, float* work);
};

}  // namespace hexinfer

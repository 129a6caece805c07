// What the binding hands to the kernels. It has no SYCL in it, so any C++ compiler reads it.
#pragma once

#include <cstdint>

namespace hexinfer::xpu {

constexpr int kMaxHeadSize = 256;
// The elements in a wide load: 16 bytes of a 16-bit format.
constexpr int kWide = 8;
// The kernels count in 32 bits: they add two positions, or the query rows of 16 sequences.
constexpr int kMaxCount = 1 << 29, kMaxRows = 1 << 25;

enum class Format : int { f16, bf16, e4m3, e5m2 };

struct Elements {
  void* data;
  Format format;
  bool wide;  // every head starts on a multiple of kWide elements, and is such a multiple long
};

// [tokens, heads * size]. All strides count elements.
struct Activations : Elements {
  std::int64_t stride;
};

// [blocks, block size, kv heads, size]. NHD and HND differ in these strides alone.
struct Plane : Elements {
  std::int64_t block_stride;
  int token_stride, head_stride;
  float scale;
};

struct Cache {
  Plane keys, values;
  int blocks, block_size;
};

struct Heads {
  int count, kv_count, size;

  int group() const { return count / kv_count; }
};

struct HeadNorm {
  const float* weight;  // null for no norm
  float eps;
};

struct StoreJob {
  Activations qkv;
  Heads heads;
  Cache cache;
  const int *positions, *slots;
  const float* rope;
  std::int64_t rope_stride;
  int rope_rows;
  HeadNorm query_norm, key_norm;
  int tokens;
};

struct AttendJob {
  Activations queries, out;
  Heads heads;
  Cache cache;
  const int *starts, *counts, *lengths, *tables;
  std::int64_t table_stride;
  int longest;  // the tokens that a row of the tables can hold
  int window;
  float scale;
  float* scratch;
  int processors;
  int tokens, sequences;
};

// The floats that `AttendJob::scratch` needs, for up to so many sequences.
std::int64_t scratch_floats(Heads heads, int sequences, int processors);

// `queue` points to an in-order sycl::queue. These return once the work is queued.
void launch(void* queue, const StoreJob& job);
void launch(void* queue, const AttendJob& job);

}  // namespace hexinfer::xpu

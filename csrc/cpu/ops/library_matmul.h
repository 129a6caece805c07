// How another module, such as oneDNN's, stands in for our micro-kernels. It crosses in a capsule.
#pragma once

#include <cstdint>

namespace hexinfer {

constexpr const char* kMatmulCapsule = "hexinfer.matmul.1";

struct LibraryMatmul {
  std::int64_t inputs, outputs;
  bool int8;  // uint8 rows and int32 sums; else float32 for both

  // sums[rows][outputs] = values[rows][inputs] x weights, both dense. Returns null, or an error.
  const char* (*multiply)(const LibraryMatmul*, const void* values, std::int64_t rows, void* sums);
};

}  // namespace hexinfer

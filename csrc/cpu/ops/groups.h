// A layer's grouped format as Python gives it, and the layout of its panels.
#pragma once

#include <string>

#include "kernels/groups/abi.h"
#include "ops/tensor.h"

namespace hexinfer {

// GroupFormat of src/domain/model/groups.py, with its names as text.
struct GroupFormat {
  int bits, zero;
  std::vector<int> levels;
  bool fp8;
  Index group, block;
  std::optional<std::string> scales, subscales, offsets;
};

GroupLayout checked_layout(const GroupFormat&, Index inputs);

// Of a prepared row.
Index chunk_bytes(const InputScheme&);

InputScheme grouped_input_scheme(const GroupLayout&, Index rotation, const std::int32_t* order);

ByteRows checked_rows(const char* name, const Tensor&, Index rows, Index columns, Type);

}  // namespace hexinfer

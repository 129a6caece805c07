// A step's sequences as attention reads them, checked.
#pragma once

#include "ops/ops.h"

namespace hexinfer {

class CheckedBatch {
 public:
  struct Sequence {
    Index start, count;  // of its rows in the step
    Index length;
    const std::int32_t* table;
  };

  explicit CheckedBatch(const NamedTensors& batch)
      : starts_("query_starts", named(batch, "query_starts")),
        counts_("query_counts", named(batch, "query_counts")),
        lengths_("lengths", named(batch, "lengths")),
        tables_("block_tables", named(batch, "block_tables")) {}

  Sequence sequence(Index number, const StepShape& shape, Index block_size) const {
    tables_.must_hold(shape.sequences);
    for (const auto* each : {&starts_, &counts_, &lengths_}) each->must_hold(shape.sequences);
    const Index length = lengths_.index(number, tables_.columns * block_size + 1);
    const Index count = counts_.index(number, std::min(length, shape.tokens) + 1);
    return {starts_.index(number, shape.tokens - count + 1), count, length, tables_[number]};
  }

 private:
  const Vector<std::int32_t> starts_, counts_, lengths_;
  const Matrix<std::int32_t> tables_;
};

}  // namespace hexinfer

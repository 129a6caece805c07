// A step's sequences as a recurrent op reads them, checked. src/ports/ops/state.py has the rules.
#pragma once

#include "ops/named.h"

namespace hexinfer {

class CheckedStates {
 public:
  struct Rows {
    Index start, end;
  };

  CheckedStates(const Arguments& given, Index pieces, Index piece_size)
      : pool_("pool", given.tensor("pool")),
        tables_("tables", given.tensor("tables")),
        places_("places", given.tensor("places"), 2, pieces),
        starts_("query_starts", given.tensor("query_starts")),
        counts_("query_counts", given.tensor("query_counts")),
        sources_("sources", given.tensor("sources")),
        targets_("targets", given.tensor("targets")),
        piece_size_(piece_size) {}

  void must_hold(const StepShape& shape) const {
    for (const auto* each : {&starts_, &counts_, &sources_}) each->must_hold(shape.sequences);
    targets_.must_hold(shape.tokens);
  }

  Rows rows(Index sequence, const StepShape& shape) const {
    const Index count = counts_.index(sequence, shape.tokens + 1);
    const Index start = starts_.index(sequence, shape.tokens - count + 1);
    return {start, start + count};
  }

  // Both are null where there is none.
  const float* source(Index sequence, Index piece) const { return find(sources_, sequence, piece); }
  float* target(Index row, Index piece) const { return find(targets_, row, piece); }

 private:
  float* find(const Vector<std::int32_t>& slots, Index at, Index piece) const {
    const Index slot = slots.index(at, tables_.rows, -1);
    if (slot < 0) return nullptr;
    const Index entry = places_[piece][0], offset = places_[piece][1];
    require(entry >= 0 && entry < tables_.columns && offset >= 0 &&
                offset + piece_size_ <= pool_.columns,
            "Piece ", piece, " of a state lies outside its slot's blocks.");
    const Index block = tables_[slot][entry];
    require(block >= 0 && block < pool_.rows, "Slot ", slot, " has block ", block,
            ", outside the pool.");
    return pool_[block] + offset;
  }

  const Matrix<float> pool_;
  const Matrix<std::int32_t> tables_, places_;
  const Vector<std::int32_t> starts_, counts_, sources_, targets_;
  const Index piece_size_;
};

// An input of a recurrent op, which never works in place.
inline Matrix<float> checked_input(const Arguments& given, const char* name, Index columns,
                                   const Matrix<float>& out) {
  Matrix<float> input(name, given.tensor(name), columns);
  require_apart(input, out);
  return input;
}

}  // namespace hexinfer

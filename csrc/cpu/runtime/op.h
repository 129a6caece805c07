// A bound op, as the executor sees it: for a step's shape, a few phases of independent tasks.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/abi.h"

namespace hexinfer {

constexpr Index ceil_div(Index count, Index unit) { return (count + unit - 1) / unit; }
constexpr Index round_up(Index count, Index unit) { return ceil_div(count, unit) * unit; }
constexpr Index kFloat = sizeof(float);
constexpr Index kCacheLine = 64;

struct StepShape {
  Index tokens, sequences, samples;
};

class Op;

struct Phase {
  Op* op;
  int stage;
  Index tasks;
  bool alone;  // runs outside the team, because it starts threads of its own
};

// What the ops of one run ask for. Scratch space lasts from an op's first phase to its last.
struct Schedule {
  int threads = 1;
  std::vector<Phase> phases;
  Index shared_bytes = 0, private_bytes = 0;

  void add(Op* op, int stage, Index tasks, bool alone = false) {
    if (tasks > 0) phases.push_back({op, stage, tasks, alone});
  }
  void need_shared(Index bytes) { shared_bytes = std::max(shared_bytes, bytes); }
  void need_private(Index bytes) { private_bytes = std::max(private_bytes, bytes); }

  // Rows to a task, for cheap rows: few enough tasks to cost little, and enough to balance.
  Index rows_per_task(Index rows) const { return ceil_div(rows, 8 * threads); }
};

struct Worker {
  std::byte* shared;
  std::byte* own;
  bool first_task;  // of this phase, on this thread

  float* floats() const { return reinterpret_cast<float*>(own); }
};

class Op {
 public:
  explicit Op(const Kernels& isa) : kernels(isa) {}
  virtual ~Op() = default;

  // Checks the shape against its tensors. Indices in those tensors are checked as they are used.
  virtual void plan(const StepShape&, Schedule&) = 0;
  virtual void run(int stage, Index task, const Worker&) = 0;

  const Kernels& kernels;
};

}  // namespace hexinfer

// Runs a list of ops on one team of threads.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>

#include "runtime/op.h"
#include "runtime/team.h"

namespace hexinfer {

class Executor {
 public:
  Executor(const Kernels& isa, int threads);

  // `poll` is called now and then on the calling thread, and stops the run by throwing.
  void run(std::span<const std::shared_ptr<Op>> ops, const StepShape&,
           const std::function<void()>& poll);

  const Kernels& kernels;

 private:
  // Uninitialised and aligned. It only grows.
  class Scratch {
   public:
    std::byte* at_least(Index bytes);

   private:
    std::unique_ptr<std::byte[]> memory_;
    Index size_ = -1;
  };

  Team team_;
  std::mutex one_run_at_a_time_;
  Schedule schedule_;
  Scratch shared_;
  std::vector<Scratch> private_;
};

}  // namespace hexinfer

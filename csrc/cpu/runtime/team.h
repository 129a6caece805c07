// The threads that run a program: OpenMP's where there is one, since torch and oneDNN use those
// too and two pools would fight over the cores; else our own.
#pragma once

#include <functional>
#include <memory>

namespace hexinfer {

class Team {
 public:
  explicit Team(int threads);
  ~Team();

  // Calls `work(thread)` on at most `threads` threads, the caller being 0, and waits for them.
  // `work` must not throw.
  void run(const std::function<void(int)>& work);

  const int threads;

 private:
  struct Pool;
  std::unique_ptr<Pool> pool_;
};

}  // namespace hexinfer

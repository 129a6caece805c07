// A phase's tasks are dealt out in equal runs, so that each thread streams through its own stretch
// of the weights. A thread that finishes early takes tasks from the others. A phase ends when its
// tasks are done, not when every thread arrives, so a thread that has lost its core holds nobody
// up unless it is in the middle of a task.
#include "runtime/executor.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>

#include "runtime/refusal.h"

namespace hexinfer {
namespace {

using Clock = std::chrono::steady_clock;
// Sleeping frees the core for a stalled teammate, but waking takes tens of microseconds.
constexpr auto kSpin = std::chrono::microseconds(200);
constexpr auto kPollInterval = std::chrono::milliseconds(50);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // most cores do not pause for `yield`
#elif defined(__riscv)
  asm volatile(".insn i 0x0f, 0, x0, x0, 0x010");  // pause, which is a harmless fence without it
#endif
}

// Consecutive phases, run by the whole team.
class Region {
 public:
  Region(std::span<const Phase> phases, int threads)
      : phases_(phases), cursors_(std::size_t(threads)) {}

  void work(int thread, Worker worker, const std::function<void()>& between_phases) noexcept {
    try {
      Index before = 0;
      for (const Phase& phase : phases_) {
        if (thread == 0) between_phases();
        if (stopped_.load(std::memory_order_relaxed)) return;
        const Index after = before + phase.tasks;
        worker.first_task = true;
        // Its own run is reported first: looking at the others' costs a cache miss for each.
        if (!report(take_run(phase, before, thread, worker), after))
          report(help_others(phase, before, thread, worker), after);
        wait_for(after);
        before = after;
      }
    } catch (...) {
      if (!stopped_.exchange(true)) error_ = std::current_exception();
      wake_sleepers();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  // Tasks are numbered on through the whole region, so a cursor never has to be reset.
  struct alignas(2 * kCacheLine) Cursor {
    std::atomic<Index> next{0};
  };

  // Does what is left of one thread's run, and returns how many tasks that was.
  Index take_run(const Phase& phase, Index before, Index owner, Worker& worker) {
    const Index threads = Index(cursors_.size());
    const Index first = before + ceil_div(phase.tasks * owner, threads);
    const Index end = before + ceil_div(phase.tasks * (owner + 1), threads);
    if (first == end) return 0;
    std::atomic<Index>& cursor = cursors_[std::size_t(owner)].next;
    Index finished = 0;
    for (Index seen = cursor.load(std::memory_order_relaxed); seen < end;) {
      const Index task = std::max(seen, first);
      if (!cursor.compare_exchange_weak(seen, task + 1, std::memory_order_relaxed)) continue;
      phase.op->run(phase.stage, task - before, worker);
      worker.first_task = false;
      ++finished;
      seen = task + 1;
    }
    return finished;
  }

  Index help_others(const Phase& phase, Index before, int thread, Worker& worker) {
    const Index threads = Index(cursors_.size());
    Index finished = 0;
    for (Index turn = 1; turn < threads; ++turn)
      finished += take_run(phase, before, (thread + turn) % threads, worker);
    return finished;
  }

  // Returns whether these tasks were the phase's last.
  bool report(Index finished, Index after) {
    if (finished == 0 || done_.fetch_add(finished) + finished != after) return false;
    wake_sleepers();
    return true;
  }

  void wait_for(Index tasks) {
    const auto ready = [&] { return done_.load() >= tasks || stopped_.load(); };
    if (ready()) return;
    for (const auto until = Clock::now() + kSpin; Clock::now() < until;)
      for (int spin = 0; spin < 64; ++spin, relax())
        if (ready()) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    woken_.wait(lock, ready);
    --sleepers_;
  }

  void wake_sleepers() {
    if (sleepers_.load() == 0) return;
    const std::lock_guard lock(mutex_);
    woken_.notify_all();
  }

  const std::span<const Phase> phases_;
  std::vector<Cursor> cursors_;
  alignas(2 * kCacheLine) std::atomic<Index> done_{0};
  alignas(2 * kCacheLine) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopped_{false};
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable woken_;
};

int checked_threads(int threads) {
  require(threads >= 1 && threads <= 1024, "threads must be from 1 to 1024, not ", threads, ".");
  return threads;
}

}  // namespace

Executor::Executor(const Kernels& isa, int threads)
    : kernels(isa), team_(checked_threads(threads)), private_(std::size_t(threads)) {
  schedule_.threads = threads;
}

std::byte* Executor::Scratch::at_least(Index bytes) {
  if (bytes > size_) {
    memory_.reset(new std::byte[std::size_t(bytes + kCacheLine)]);
    size_ = bytes;
  }
  return memory_.get() + -reinterpret_cast<std::uintptr_t>(memory_.get()) % kCacheLine;
}

void Executor::run(std::span<const std::shared_ptr<Op>> ops, const StepShape& shape,
                   const std::function<void()>& poll) {
  require(shape.tokens >= 0 && shape.sequences >= 0 && shape.samples >= 0,
          "A step's counts must not be negative.");
  const std::lock_guard lock(one_run_at_a_time_);
  schedule_.phases.clear();
  for (const auto& op : ops) op->plan(shape, schedule_);
  std::vector<Worker> workers;
  for (Scratch& own : private_)
    workers.push_back(
        {shared_.at_least(schedule_.shared_bytes), own.at_least(schedule_.private_bytes), true});

  const std::function<void()> between_phases = [&poll,
                                                due = Clock::now() + kPollInterval]() mutable {
    if (!poll || Clock::now() < due) return;
    poll();
    due = Clock::now() + kPollInterval;
  };
  const auto end = schedule_.phases.cend();
  for (auto first = schedule_.phases.cbegin(); first != end;) {
    if (first->alone) {
      between_phases();
      for (Index task = 0; task < first->tasks; ++task)
        first->op->run(first->stage, task, workers[0]);
      ++first;
      continue;
    }
    const auto last = std::find_if(first, end, [](const Phase& phase) { return phase.alone; });
    Region region({first, last}, team_.threads);
    team_.run(
        [&](int thread) { region.work(thread, workers[std::size_t(thread)], between_phases); });
    region.rethrow();
    first = last;
  }
}

}  // namespace hexinfer

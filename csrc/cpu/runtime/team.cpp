#include "runtime/team.h"

#ifdef _OPENMP
#include <omp.h>
#include <unistd.h>
#else
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>
#endif

namespace hexinfer {

#ifdef _OPENMP

struct Team::Pool {};

Team::Team(int count) : threads(count) {}

void Team::run(const std::function<void(int)>& work) {
  // OpenMP's threads do not survive a fork, and it would wait for them for ever.
  static const pid_t first_process = getpid();
  if (getpid() != first_process) return work(0);
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
}

#else

struct Team::Pool {
  std::mutex mutex;
  std::condition_variable posted, left;
  const std::function<void(int)>* work = nullptr;
  unsigned long round = 0;
  int working = 0;
  bool closing = false;
  std::vector<std::thread> helpers;

  void serve(int thread) {
    std::unique_lock lock(mutex);
    for (unsigned long joined = 0;; joined = round) {
      posted.wait(lock, [&] { return closing || (work && round != joined); });
      if (closing) return;
      const auto& task = *work;
      ++working;
      lock.unlock();
      task(thread);
      lock.lock();
      if (--working == 0) left.notify_one();
    }
  }

  ~Pool() {
    {
      const std::lock_guard lock(mutex);
      closing = true;
    }
    posted.notify_all();
    for (std::thread& helper : helpers) helper.join();
  }
};

Team::Team(int count) : threads(count), pool_(std::make_unique<Pool>()) {
  for (int thread = 1; thread < count; ++thread)
    pool_->helpers.emplace_back(&Pool::serve, pool_.get(), thread);
}

void Team::run(const std::function<void(int)>& work) {
  std::unique_lock lock(pool_->mutex);
  pool_->work = &work;
  ++pool_->round;
  lock.unlock();
  pool_->posted.notify_all();
  work(0);
  lock.lock();
  pool_->work = nullptr;  // a helper that has not woken yet has nothing left to do
  pool_->left.wait(lock, [&] { return pool_->working == 0; });
}

#endif

Team::~Team() = default;

}  // namespace hexinfer

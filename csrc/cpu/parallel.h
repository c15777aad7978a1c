// Shares the work of a kernel among OpenMP threads, statically or by work stealing.
#pragma once

#include <omp.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace bridge {

// Below this many simple operations, waking a second thread costs more than it saves.
inline constexpr int64_t kWorkWorthSharing = 1 << 16;

// Calls `body(begin, end)` on consecutive parts of [0, tasks), one for each thread.
template <typename Body>
void parallel_for(int64_t tasks, int64_t work, const Body& body) {
  if (tasks <= 0) return;
  if (tasks == 1 || work < kWorkWorthSharing) return body(0, tasks);
#pragma omp parallel
  {
    const int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    const int64_t begin = tasks * thread / threads, end = tasks * (thread + 1) / threads;
    if (begin < end) body(begin, end);
  }
}

// Implements work stealing: a thread takes its own range of tasks, then what the others have not
// reached. Shared cores differ in speed, and the faster one should not wait.
class Tasks {
 public:
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };

  Tasks(std::vector<Run>& runs, int thread) : runs_(runs), thread_(thread) {}

  bool take(int64_t& task) {
    for (; exhausted_ < runs_.size(); ++exhausted_) {
      const size_t owner = thread_ + exhausted_;
      Run& run = runs_[owner < runs_.size() ? owner : owner - runs_.size()];
      if (run.next.load(std::memory_order_relaxed) >= run.end) continue;
      if ((task = run.next.fetch_add(1, std::memory_order_relaxed)) < run.end) return true;
    }
    return false;
  }

  int thread() const { return thread_; }

 private:
  std::vector<Run>& runs_;
  const int thread_;
  size_t exhausted_ = 0;
};

// Calls `body(Tasks&)` on each thread. A task's result must not depend on who takes it.
template <typename Body>
void share_tasks(int64_t tasks, int64_t work, const Body& body) {
  const int threads = tasks > 1 && work >= kWorkWorthSharing ? omp_get_max_threads() : 1;
  std::vector<Tasks::Run> runs(threads);
  for (int i = 0; i < threads; ++i) {
    runs[i].next.store(tasks * i / threads, std::memory_order_relaxed);
    runs[i].end = tasks * (i + 1) / threads;
  }
  parallel_for(threads, work, [&](int thread, int) {
    Tasks mine(runs, thread);
    body(mine);
  });
}

}  // namespace bridge

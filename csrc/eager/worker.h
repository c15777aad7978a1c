// Runs jobs on a thread of its own, one at a time.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>

namespace bridge::eager {

// A worker is never destroyed, as its thread never ends.
class Worker {
 public:
  Worker();

  // Starts a job that does not throw, in the caller's floating-point mode.
  void start(std::function<void()> job);
  void wait();

 private:
  [[noreturn]] void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::function<void()> job_;
  unsigned mode_ = 0;
};

// For its lifetime, the OpenMP threads that this thread uses go to sleep soon after their work.
// They would otherwise spin on the cores that another team needs next.
class ShortSpinning {
 public:
  ShortSpinning();
  ~ShortSpinning();

 private:
  const int before_;
};

}  // namespace bridge::eager

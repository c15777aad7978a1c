// Collects what the report says of eager kernels. Each kernel also counts its own calls.
#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <string>

#include "core/lock.h"

namespace bridge::eager {

class Statistics {
 public:
  using Flushes = std::map<std::pair<std::string, std::string>, int64_t>;  // by cause and line

  std::atomic<int64_t> calls_in_engine = 0;
  std::atomic<int64_t> engine_nanoseconds = 0, paddle_nanoseconds = 0;

  void count_flush(std::string cause, std::string line) {
    const auto lock = lock_shared_state();
    ++flushes_[{std::move(cause), std::move(line)}];
  }

  Flushes flushes() const {
    const auto lock = lock_shared_state();
    return flushes_;
  }

 private:
  Flushes flushes_;
};

inline Statistics& statistics = *new Statistics;

// Adds its lifetime to a total.
class Stopwatch {
 public:
  explicit Stopwatch(std::atomic<int64_t>& nanoseconds) : total_(nanoseconds) {}
  ~Stopwatch() { total_ += std::chrono::nanoseconds(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  std::atomic<int64_t>& total_;
  const Clock::time_point start_ = Clock::now();
};

}  // namespace bridge::eager

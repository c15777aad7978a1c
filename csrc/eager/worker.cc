#include "eager/worker.h"

#include <xmmintrin.h>

#include <algorithm>
#include <thread>

// These are extensions of Paddle's OpenMP library. The time is in milliseconds.
extern "C" int kmp_get_blocktime();
extern "C" void kmp_set_blocktime(int time);

namespace bridge::eager {

Worker::Worker() { std::thread(&Worker::serve, this).detach(); }

void Worker::start(std::function<void()> job) {
  {
    const std::lock_guard lock(mutex_);
    job_ = std::move(job);
    mode_ = _mm_getcsr();
  }
  changed_.notify_all();
}

void Worker::wait() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !job_; });
}

void Worker::serve() {
  const ShortSpinning spinning;
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return bool(job_); });
    lock.unlock();
    _mm_setcsr(mode_);
    job_();
    lock.lock();
    job_ = nullptr;
    lock.unlock();
    changed_.notify_all();
  }
}

ShortSpinning::ShortSpinning() : before_(kmp_get_blocktime()) {
  kmp_set_blocktime(std::min(before_, 1));
}

ShortSpinning::~ShortSpinning() { kmp_set_blocktime(before_); }

}  // namespace bridge::eager

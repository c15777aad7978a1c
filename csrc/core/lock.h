// Provides the one lock over all state that concurrent runs share. It is held only briefly.
#pragma once

#include <pthread.h>

#include <mutex>

namespace bridge {

// Takes the lock. `fork` waits for it, so a child never inherits it from a thread that it lacks.
[[nodiscard]] inline std::unique_lock<std::mutex> lock_shared_state() {
  static std::mutex mutex;
  constexpr auto unlock = [] { mutex.unlock(); };
  [[maybe_unused]] static const int once = pthread_atfork([] { mutex.lock(); }, unlock, unlock);
  return std::unique_lock(mutex);
}

}  // namespace bridge

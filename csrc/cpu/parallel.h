#pragma once

#include <omp.h>

#include <cstdint>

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

}  // namespace bridge

#include "cpu/device.h"

#include <omp.h>

#include "core/budget.h"
#include "onednn/primitive.h"

namespace bridge {
namespace {

// Sets OpenMP's thread count for its lifetime. OpenMP keeps the count for each calling thread, and
// Paddle's own ops use it too.
class ThreadCount {
 public:
  explicit ThreadCount(int threads) { omp_set_num_threads(threads); }
  ~ThreadCount() { omp_set_num_threads(previous_); }

 private:
  const int previous_ = omp_get_max_threads();
};

}  // namespace

void CpuDevice::enter(const std::function<void()>& work) {
  const ThreadCount count(threads_);
  work();
}

void CpuDevice::run(Instance& instance, const std::vector<void*>& inputs,
                    const std::vector<void*>& outputs, double* seconds) {
  std::unique_ptr<Arena> arena = arenas_->take(instance.arena_bytes(), Budget::for_arenas());
  const size_t in_use = arena->bytes();
  instance.run(inputs, outputs, arena->data(), seconds);
  arenas_->give_back(std::move(arena));
  arenas_->shrink_to(in_use + std::max(in_use, Budget::for_arenas()));
}

void CpuDevice::trim() { onednn::trim_cache(); }

void CpuDevice::shrink() { arenas_->shrink_to(Budget::for_arenas()); }

int CpuDevice::team_size() {
  int size = 0;
  enter([&] {
#pragma omp parallel reduction(+ : size)
    ++size;
  });
  return size;
}

}  // namespace bridge

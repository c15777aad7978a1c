#include "core/instance_cache.h"

#include <algorithm>

#include "core/budget.h"
#include "core/lock.h"

namespace bridge {
namespace {

// A plan keeps instances for this many sizes even if they are cheap to rebind. That serves a few
// sizes that take turns, while a length that grows without end takes no more memory.
constexpr size_t kCheapInstancesKept = 8;

}  // namespace

InstanceCache& InstanceCache::shared() {
  static auto* cache = new InstanceCache;  // plans may outlive this library's statics
  return *cache;
}

size_t InstanceCache::bytes() const {
  const auto lock = lock_shared_state();
  return bytes_;
}

std::unique_ptr<Instance> InstanceCache::take(const Plan& plan, const DimValues& dims) {
  const auto lock = lock_shared_state();
  const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const auto& idle) {
    return &idle->plan() == &plan && idle->dims() == dims;
  });
  if (found != idle_.rend()) return remove(std::prev(found.base()));

  const auto oldest = std::find_if(idle_.begin(), idle_.end(),
                                   [&](const auto& idle) { return &idle->plan() == &plan; });
  return oldest != idle_.end() && is_expendable(oldest, dims) ? remove(oldest) : nullptr;
}

// Says whether a plan's oldest instance should be rebound to `dims`. That is so if little is lost,
// or if keeping a new instance would evict it anyway.
bool InstanceCache::is_expendable(Instances::iterator oldest, const DimValues& dims) {
  const Instance& instance = **oldest;
  if (instance.device_state) return false;  // a GPU has captured its kernels in a graph
  if (counts_[&instance.plan()] >= kCheapInstancesKept && !instance.is_costly_to_rebind(dims)) {
    return true;
  }
  const auto is_evictable = [&](const auto& idle) { return counts_[&idle->plan()] > 1; };
  return bytes_ + instance.retained_bytes() > Budget::for_instances() &&
         std::none_of(idle_.begin(), oldest, is_evictable);
}

bool InstanceCache::keep(std::unique_ptr<Instance> instance) {
  const auto lock = lock_shared_state();
  bytes_ += instance->retained_bytes();
  ++counts_[&instance->plan()];
  idle_.push_back(std::move(instance));

  const size_t before = idle_.size();
  for (auto next = idle_.begin(); next != idle_.end() && bytes_ > Budget::for_instances();) {
    const auto oldest = next++;
    if (counts_[&(*oldest)->plan()] > 1) remove(oldest);
  }
  return idle_.size() < before;
}

void InstanceCache::drop_all_of(const Plan& plan) {
  const auto lock = lock_shared_state();
  for (auto next = idle_.begin(); next != idle_.end();) {
    if (const auto current = next++; &(*current)->plan() == &plan) remove(current);
  }
  counts_.erase(&plan);
}

std::unique_ptr<Instance> InstanceCache::remove(Instances::iterator position) {
  std::unique_ptr<Instance> instance = std::move(*position);
  idle_.erase(position);
  bytes_ -= instance->retained_bytes();
  --counts_[&instance->plan()];
  return instance;
}

}  // namespace bridge

#include "core/instance_cache.h"

#include <algorithm>

#include "core/budget.h"
#include "core/lock.h"

namespace bridge {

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
  return found == idle_.rend() ? nullptr : remove(std::prev(found.base()));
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

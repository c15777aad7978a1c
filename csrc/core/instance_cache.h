// Caches the idle instances of every plan in the process, within the memory budget.
#pragma once

#include <list>
#include <unordered_map>

#include "core/instance.h"

namespace bridge {

// A running instance is not here, so eviction cannot reach it.
class InstanceCache {
 public:
  static InstanceCache& shared();

  size_t bytes() const;

  // Removes and returns an idle instance for these sizes. Failing that, it returns one for other
  // sizes that is better rebound than kept, or null.
  std::unique_ptr<Instance> take(const Plan& plan, const DimValues& dims);
  // Caches the instance, and says whether others were evicted. Each plan's latest instance stays,
  // whatever the budget.
  bool keep(std::unique_ptr<Instance> instance);
  void drop_all_of(const Plan& plan);

 private:
  using Instances = std::list<std::unique_ptr<Instance>>;

  bool is_expendable(Instances::iterator oldest, const DimValues& dims);
  std::unique_ptr<Instance> remove(Instances::iterator position);

  Instances idle_;  // least recently used first
  std::unordered_map<const Plan*, size_t> counts_;
  size_t bytes_ = 0;
};

}  // namespace bridge

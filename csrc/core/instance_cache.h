// The idle instances of every plan in the process, within the budget.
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

  // Null if there is none for these sizes.
  std::unique_ptr<Instance> take(const Plan& plan, const DimValues& dims);
  // Answers whether others had to go. Each plan's latest instance stays, whatever the budget.
  bool keep(std::unique_ptr<Instance> instance);
  void drop_all_of(const Plan& plan);

 private:
  using Instances = std::list<std::unique_ptr<Instance>>;

  std::unique_ptr<Instance> remove(Instances::iterator position);

  Instances idle_;  // least recently used first
  std::unordered_map<const Plan*, size_t> counts_;
  size_t bytes_ = 0;
};

}  // namespace bridge

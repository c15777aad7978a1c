#include "onednn/packing.h"

#include <map>

#include "core/lock.h"

namespace bridge::onednn {
namespace {

using Desc = dnnl::memory::desc;
using Packed = std::shared_ptr<const dnnl::memory>;

class Copies {
 public:
  Packed find(const void* source, const Desc& from, const Desc& to) const {
    for (auto [copy, end] = by_source_.equal_range(source); copy != end; ++copy) {
      const Packed memory = copy->second.memory.lock();
      if (memory && copy->second.from == from && memory->get_desc() == to) return memory;
    }
    return nullptr;
  }

  void add(const void* source, const Desc& from, const Packed& memory) {
    for (auto copy = by_source_.begin(); copy != by_source_.end();) {
      copy = copy->second.memory.expired() ? by_source_.erase(copy) : std::next(copy);
    }
    by_source_.emplace(source, Copy{from, memory});
  }

 private:
  struct Copy {
    Desc from;
    std::weak_ptr<const dnnl::memory> memory;
  };
  std::multimap<const void*, Copy> by_source_;
};

}  // namespace

Packed packed(const dnnl::memory& weights, const Desc& layout,
              const std::function<void(void*)>& fill) {
  static auto* copies = new Copies;  // kernels may outlive this library's statics
  const void* source = weights.get_data_handle();
  if (!source) throw std::logic_error("only constant weights can be packed");
  const Desc from = weights.get_desc();
  auto lock = lock_shared_state();
  if (Packed found = copies->find(source, from, layout)) return found;

  lock.unlock();
  dnnl::memory original = weights, copy(layout, weights.get_engine());
  if (fill) {
    fill(copy.get_data_handle());
  } else {
    dnnl::reorder(original, copy).execute(dnnl::stream(weights.get_engine()), original, copy);
  }
  lock.lock();

  if (Packed found = copies->find(source, from, layout)) return found;  // another thread won
  const Packed memory = std::make_shared<const dnnl::memory>(copy);
  copies->add(source, from, memory);
  return memory;
}

}  // namespace bridge::onednn

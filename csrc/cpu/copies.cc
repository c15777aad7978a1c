#include "cpu/copies.h"

#include <algorithm>
#include <map>

#include "core/lock.h"
#include "cpu/mapped_file.h"

namespace bridge {
namespace {

struct Copy {
  Sources sources;
  std::any recipe;
  std::weak_ptr<const void> data;
};

// The key is the address of the first source. Kernels may outlive this library's statics.
auto& by_address = *new std::multimap<const char*, Copy>;

bool is_same_place(std::string_view a, std::string_view b) {
  return a.data() == b.data() && a.size() == b.size();
}

void drop_expired() {
  for (auto entry = by_address.begin(); entry != by_address.end();) {
    entry = entry->second.data.expired() ? by_address.erase(entry) : std::next(entry);
  }
}

}  // namespace

std::string_view extent(const void* data, size_t element_size, const Dims& shape,
                        const Dims& strides) {
  int64_t last = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return {static_cast<const char*>(data), std::max<int64_t>(last + 1, 0) * element_size};
}

std::shared_ptr<const void> find_or_make_copy(
    const Sources& sources, std::any recipe, const std::function<bool(const std::any&)>& is_same,
    const std::function<std::shared_ptr<const void>()>& make) {
  for (const std::string_view source : sources) {
    if (!source.data()) throw std::logic_error("only constant weights can be packed");
  }
  const auto find = [&]() -> std::shared_ptr<const void> {
    for (auto [entry, end] = by_address.equal_range(sources[0].data()); entry != end; ++entry) {
      const Copy& copy = entry->second;
      const bool fits = std::equal(sources.begin(), sources.end(), copy.sources.begin(),
                                   copy.sources.end(), is_same_place);
      if (auto data = fits && is_same(copy.recipe) ? copy.data.lock() : nullptr) return data;
    }
    return nullptr;
  };
  auto lock = lock_shared_state();
  if (auto found = find()) return found;

  lock.unlock();
  const std::shared_ptr<const void> data = make();
  for (const std::string_view source : sources) release_pages(source);
  lock.lock();

  if (auto found = find()) return found;  // another thread won
  drop_expired();
  by_address.emplace(sources[0].data(), Copy{sources, std::move(recipe), data});
  return data;
}

}  // namespace bridge

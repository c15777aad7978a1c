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

struct Source {
  std::string_view bytes;
  size_t checksum;
  std::shared_ptr<Copy> copy;
};

// It has an entry for each source of each copy. Kernels may outlive this library's statics.
auto& by_address = *new std::multimap<const char*, Source>;

size_t checksum_of(std::string_view bytes) {
  return is_mapped(bytes) ? 0 : std::hash<std::string_view>()(bytes);
}

bool is_same_place(std::string_view a, std::string_view b) {
  return a.data() == b.data() && a.size() == b.size();
}

void drop_expired() {
  for (auto entry = by_address.begin(); entry != by_address.end();) {
    entry = entry->second.copy->data.expired() ? by_address.erase(entry) : std::next(entry);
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
      const Copy& copy = *entry->second.copy;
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
  const auto copy = std::make_shared<Copy>(Copy{sources, std::move(recipe), data});
  std::vector<Source> entries;
  for (const std::string_view source : sources) {
    entries.push_back({source, checksum_of(source), copy});
    release_pages(source);
  }
  lock.lock();

  if (auto found = find()) return found;  // another thread won
  drop_expired();
  for (const Source& entry : entries) by_address.emplace(entry.bytes.data(), entry);
  return data;
}

void forget_stale_copies(std::string_view bytes) {
  std::vector<Source> inside;
  auto lock = lock_shared_state();
  const auto end = by_address.lower_bound(bytes.end());
  for (auto entry = by_address.lower_bound(bytes.begin()); entry != end; ++entry) {
    const Source& source = entry->second;
    if (source.bytes.end() <= bytes.end() && !source.copy->data.expired()) inside.push_back(source);
  }
  lock.unlock();
  for (const Source& source : inside) {
    if (checksum_of(source.bytes) == source.checksum) continue;
    const auto again = lock_shared_state();
    source.copy->data.reset();
  }
}

}  // namespace bridge

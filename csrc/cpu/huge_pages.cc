#include "cpu/huge_pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <utility>

#include "core/lock.h"
#include "cpu/arena.h"

namespace bridge {
namespace {

constexpr size_t kPage = 4 << 10, kRegion = 64 << 20;
constexpr size_t kSmall = 64 << 10;  // a model of such pieces would not fill one huge page
constexpr std::align_val_t kCacheLine{64};

}  // namespace

std::shared_ptr<std::byte> allocate_in_huge_pages(size_t bytes) {
  if (bytes < kSmall) {
    return {static_cast<std::byte*>(operator new(bytes, kCacheLine)),
            [](std::byte* data) { operator delete(data, kCacheLine); }};
  }
  static auto& latest = *new std::weak_ptr<Arena>;
  static size_t used = 0;
  const size_t size = (bytes + kPage - 1) / kPage * kPage;
  const auto lock = lock_shared_state();
  std::shared_ptr<Arena> region = latest.lock();
  if (!region || used + size > region->bytes()) {
    latest = region = std::make_shared<Arena>(std::max(size, kRegion));
    used = 0;
  }
  std::byte* const start = region->data() + std::exchange(used, used + size);
  return {start, [region, size](std::byte* data) { madvise(data, size, MADV_DONTNEED); }};
}

}  // namespace bridge

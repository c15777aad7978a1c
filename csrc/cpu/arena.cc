#include "cpu/arena.h"

#include <sys/mman.h>

#include <new>

namespace bridge {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

}  // namespace

Arena::Arena(size_t bytes) : bytes_((bytes / kHugePage + 1) * kHugePage) {
  void* pages = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  madvise(pages, bytes_, MADV_HUGEPAGE);  // only advice: small pages work too
  data_ = static_cast<std::byte*>(pages);
}

Arena::~Arena() { munmap(data_, bytes_); }

std::shared_ptr<ArenaPool> ArenaPool::shared() {
  static std::mutex mutex;
  static std::weak_ptr<ArenaPool> current;
  std::lock_guard lock(mutex);
  std::shared_ptr<ArenaPool> pool = current.lock();
  if (!pool) current = pool = std::make_shared<ArenaPool>();
  return pool;
}

std::unique_ptr<Arena> ArenaPool::take(size_t bytes) {
  std::unique_ptr<Arena> arena;
  {
    std::lock_guard lock(mutex_);
    if (!idle_.empty()) {
      arena = std::move(idle_.back());
      idle_.pop_back();
    }
  }
  if (arena && arena->bytes() >= bytes) return arena;
  arena.reset();
  return std::make_unique<Arena>(bytes);
}

void ArenaPool::give_back(std::unique_ptr<Arena> arena) {
  std::lock_guard lock(mutex_);
  idle_.push_back(std::move(arena));
}

}  // namespace bridge

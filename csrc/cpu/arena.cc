#include "cpu/arena.h"

#include <sys/mman.h>

#include <new>

#include "core/lock.h"

namespace bridge {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
// An oversized arena survives this many runs, because forward and backward programs take turns in
// one arena, which must not shrink in between.
constexpr int kPatience = 8;

}  // namespace

Arena::Arena(size_t bytes) : bytes_((bytes / kHugePage + 1) * kHugePage) {
  void* pages = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  // This is only advice. It skips the partly used last page, where small pages waste less.
  madvise(pages, bytes_ - kHugePage, MADV_HUGEPAGE);
  data_ = static_cast<std::byte*>(pages);
}

Arena::~Arena() { munmap(data_, bytes_); }

bool Arena::suits(size_t needed, size_t spare) {
  wasteful_runs_ = bytes_ > needed + spare + kHugePage ? wasteful_runs_ + 1 : 0;
  return bytes_ >= needed && wasteful_runs_ <= kPatience;
}

std::shared_ptr<ArenaPool> ArenaPool::shared() {
  static std::weak_ptr<ArenaPool> current;
  const auto lock = lock_shared_state();
  std::shared_ptr<ArenaPool> pool = current.lock();
  if (!pool) current = pool = std::make_shared<ArenaPool>();
  return pool;
}

std::unique_ptr<Arena> ArenaPool::take(size_t bytes, size_t spare) {
  std::unique_ptr<Arena> arena;
  {
    const auto lock = lock_shared_state();
    if (!idle_.empty()) {
      arena = std::move(idle_.back());
      idle_.pop_back();
    }
  }
  if (arena && arena->suits(bytes, spare)) return arena;
  arena.reset();
  return std::make_unique<Arena>(bytes);
}

void ArenaPool::give_back(std::unique_ptr<Arena> arena) {
  const auto lock = lock_shared_state();
  idle_.push_back(std::move(arena));
}

void ArenaPool::shrink_to(size_t bytes) {
  std::vector<std::unique_ptr<Arena>> freed;  // after the lock is released
  const auto lock = lock_shared_state();
  auto kept = idle_.end();
  while (kept != idle_.begin() && kept[-1]->bytes() <= bytes) bytes -= (*--kept)->bytes();
  std::move(idle_.begin(), kept, std::back_inserter(freed));
  idle_.erase(idle_.begin(), kept);
}

}  // namespace bridge

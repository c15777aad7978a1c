#include "paddle/output_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>

namespace bridge {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kSmallestPooled = size_t{64} << 10;  // the heap recycles smaller ones well
constexpr size_t kLargestWaste = 2;                   // a block serves down to half its size
constexpr size_t kHeadroom = 8;                       // a block that grows gains an eighth more

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

void* new_pages(size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  madvise(pages, bytes, MADV_HUGEPAGE);  // only advice: small pages work too
  return pages;
}

}  // namespace

std::shared_ptr<phi::Allocation> untouched_zeros(size_t bytes) {
  const auto unmap = [](phi::Allocation* zeros) { munmap(zeros->ptr(), zeros->size()); };
  return std::make_shared<phi::Allocation>(new_pages(bytes), bytes, +unmap, phi::CPUPlace());
}

class OutputPool::Lease : public phi::Allocation {
 public:
  Lease(Block block, size_t bytes, std::weak_ptr<OutputPool> pool)
      : Allocation(block.get(), bytes, phi::CPUPlace()),
        block_(std::move(block)),
        pool_(std::move(pool)) {}

  ~Lease() override {
    if (const auto pool = pool_.lock()) pool->give_back(std::move(block_));
  }

 private:
  Block block_;
  std::weak_ptr<OutputPool> pool_;
};

void OutputPool::Release::operator()(void* data) const {
  mapped_bytes ? void(munmap(data, mapped_bytes)) : std::free(data);
}

std::shared_ptr<OutputPool> OutputPool::shared() {
  static std::mutex mutex;
  static std::weak_ptr<OutputPool> current;
  std::lock_guard lock(mutex);
  std::shared_ptr<OutputPool> pool = current.lock();
  if (!pool) current = pool = std::make_shared<OutputPool>();
  return pool;
}

std::shared_ptr<phi::Allocation> OutputPool::allocate(size_t bytes) {
  if (bytes >= kSmallestPooled)
    return std::make_shared<Lease>(take(bytes), bytes, weak_from_this());
  Block block(std::aligned_alloc(kAlignment, round_up(bytes + 1, kAlignment)), Release{0});
  if (!block) throw std::bad_alloc();
  return std::make_shared<Lease>(std::move(block), bytes, std::weak_ptr<OutputPool>());
}

bool OutputPool::made(const phi::Allocation& memory) { return typeid(memory) == typeid(Lease); }

bool OutputPool::would_recycle(const phi::Allocation& memory) {
  return made(memory) && memory.size() >= kSmallestPooled;
}

OutputPool::Block OutputPool::take(size_t bytes) {
  std::lock_guard lock(mutex_);
  Block block(nullptr, Release{bytes});
  const auto fit = idle_.lower_bound(bytes);
  if (fit != idle_.end() && fit->first <= kLargestWaste * bytes) {
    block = take_idle(fit);
  } else {
    if (fit != idle_.begin() && std::prev(fit)->first >= bytes / kLargestWaste)
      block = take_idle(std::prev(fit));
    // As sizes change, the pool exceeds the peak that was ever in use by at most a quarter.
    const size_t limit = std::max(most_leased_bytes_, leased_bytes_ + bytes) / 4 * 5;
    while (!idle_.empty() && idle_bytes_ + leased_bytes_ + bytes > limit) drop_oldest();
    block ? grow(block, bytes + bytes / kHeadroom) : block.reset(new_pages(bytes));
  }
  leased_bytes_ += block.get_deleter().mapped_bytes;
  most_leased_bytes_ = std::max(most_leased_bytes_, leased_bytes_);
  return block;
}

OutputPool::Block OutputPool::take_idle(IdleBlocks::iterator idle) {
  idle_bytes_ -= idle->first;
  return std::move(idle_.extract(idle).mapped().block);
}

void OutputPool::grow(Block& block, size_t bytes) {
  void* pages = mremap(block.get(), block.get_deleter().mapped_bytes, bytes, MREMAP_MAYMOVE);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  block.release();
  block = Block(pages, Release{bytes});
}

void OutputPool::give_back(Block block) {
  std::lock_guard lock(mutex_);
  const size_t bytes = block.get_deleter().mapped_bytes;
  leased_bytes_ -= bytes;
  idle_bytes_ += bytes;
  idle_.emplace_hint(idle_.lower_bound(bytes), bytes, Idle{std::move(block), clock_++});
}

void OutputPool::drop_oldest() {
  const auto oldest = std::min_element(
      idle_.begin(), idle_.end(), [](auto& a, auto& b) { return a.second.since < b.second.since; });
  take_idle(oldest);
}

}  // namespace bridge

// Pools the memory of the tensors that the engine returns. Paddle gives a large tensor's pages back
// to the system when it dies. Faulting them in again on every step would cost more than most
// kernels do, so the pool keeps them for the next step. If that needs a little more, as a KV cache
// does, a block grows and keeps the pages that it has.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "paddle/phi/core/allocator.h"

namespace bridge {

// Returns zero-filled pages, which take no physical memory until they are written.
std::shared_ptr<phi::Allocation> untouched_zeros(size_t bytes);

class OutputPool : public std::enable_shared_from_this<OutputPool> {
 public:
  // Returns the process's pool, which is freed with the last segment. Tensors may outlive it.
  static std::shared_ptr<OutputPool> shared();

  std::shared_ptr<phi::Allocation> allocate(size_t bytes);

  static bool made(const phi::Allocation& memory);

  // Says whether the memory would return to a pool if its users released it.
  static bool would_recycle(const phi::Allocation& memory);

 private:
  class Lease;
  struct Release {
    size_t mapped_bytes;  // or zero, if it came from the heap
    void operator()(void* data) const;
  };
  using Block = std::unique_ptr<void, Release>;
  struct Idle {
    Block block;
    uint64_t since;
  };
  using IdleBlocks = std::multimap<size_t, Idle>;  // by size

  Block take(size_t bytes);
  Block take_idle(IdleBlocks::iterator idle);
  static void grow(Block& block, size_t bytes);
  void give_back(Block block);
  void drop_oldest();

  std::mutex mutex_;
  IdleBlocks idle_;
  size_t idle_bytes_ = 0, leased_bytes_ = 0, most_leased_bytes_ = 0;
  uint64_t clock_ = 0;
};

}  // namespace bridge

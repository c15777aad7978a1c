// Working memory for runs on the CPU.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace bridge {

// Pages straight from the kernel: they go back to it when freed, which malloc does not promise.
class Arena {
 public:
  explicit Arena(size_t bytes);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Notes a run's need. False once several runs in a row have left over `spare` bytes unused.
  bool suits(size_t needed, size_t spare);

  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_;
  std::byte* data_;
  int wasteful_runs_ = 0;
};

// One arena for each concurrent run. Programs that take turns, like training and evaluation, share.
class ArenaPool {
 public:
  // The process's pool, which lives while anything holds it.
  static std::shared_ptr<ArenaPool> shared();

  // It may be larger by `spare`, and for a few runs by more.
  std::unique_ptr<Arena> take(size_t bytes, size_t spare);
  void give_back(std::unique_ptr<Arena> arena);
  // Frees idle arenas, least recently used first, until the rest fit in `bytes`.
  void shrink_to(size_t bytes);

 private:
  std::vector<std::unique_ptr<Arena>> idle_;
};

}  // namespace bridge

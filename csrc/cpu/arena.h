// Working memory for runs on the CPU.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

namespace bridge {

// Pages straight from the kernel: they go back to it when freed, which malloc does not promise.
class Arena {
 public:
  explicit Arena(size_t bytes);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_;
  std::byte* data_;
};

// One arena for each concurrent run. Programs that take turns, like training and evaluation, share.
class ArenaPool {
 public:
  // The process's pool, which lives while anything holds it.
  static std::shared_ptr<ArenaPool> shared();

  std::unique_ptr<Arena> take(size_t bytes);
  void give_back(std::unique_ptr<Arena> arena);

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Arena>> idle_;
};

}  // namespace bridge

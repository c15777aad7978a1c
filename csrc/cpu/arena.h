// Provides the working memory for runs on the CPU.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace bridge {

// An arena is mapped pages, which return to the system when freed. malloc does not promise that.
class Arena {
 public:
  explicit Arena(size_t bytes);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Says whether a run that needs this much should reuse the arena. It should not if the arena is
  // too small, or once several runs in a row have left more than `spare` bytes unused.
  bool suits(size_t needed, size_t spare);

  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_;
  std::byte* data_;
  int wasteful_runs_ = 0;
};

// Keeps one arena for each concurrent run. Programs that take turns, such as training and
// evaluation, share one.
class ArenaPool {
 public:
  // Returns the process's pool, which lives while anything holds it.
  static std::shared_ptr<ArenaPool> shared();

  // Returns an arena of at least `bytes`. It may be larger by `spare`, and for a few runs by more.
  std::unique_ptr<Arena> take(size_t bytes, size_t spare);
  void give_back(std::unique_ptr<Arena> arena);
  // Frees idle arenas, least recently used first, until the rest fit in `bytes`.
  void shrink_to(size_t bytes);

 private:
  std::vector<std::unique_ptr<Arena>> idle_;
};

}  // namespace bridge

// Limits the memory that the process keeps for input sizes that it has seen before.
#pragma once

#include <atomic>
#include <cstddef>

namespace bridge {

class Budget {
 public:
  static void set(size_t bytes) { bytes_ = bytes; }
  static size_t for_arenas() { return bytes_ / 4; }
  static size_t for_instances() { return bytes_ - for_arenas(); }

 private:
  static inline std::atomic<size_t> bytes_ = size_t{256} << 20;
};

}  // namespace bridge

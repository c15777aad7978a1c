// Packs buffers into one arena so that two share memory only if they are never live together.
#pragma once

#include <cstddef>
#include <vector>

namespace bridge {

inline constexpr size_t kAlignment = 256;  // cache lines on a CPU, what cuDNN likes on a GPU

constexpr size_t aligned(size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

struct Lifetime {
  size_t bytes;
  size_t first_step;
  size_t last_step;
};

struct Placement {
  std::vector<size_t> offsets;
  size_t total_bytes = 0;
};

Placement place(const std::vector<Lifetime>& lifetimes);

}  // namespace bridge

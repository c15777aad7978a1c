#include "core/placement.h"

#include <algorithm>
#include <numeric>

namespace bridge {

// Places the largest buffers first, each at the lowest offset that is free for its whole lifetime.
// Low offsets are reused the most, which keeps short-lived buffers in cache.
Placement place(const std::vector<Lifetime>& lifetimes) {
  std::vector<size_t> by_size(lifetimes.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::stable_sort(by_size.begin(), by_size.end(),
                   [&](size_t a, size_t b) { return lifetimes[a].bytes > lifetimes[b].bytes; });

  struct Block {
    size_t begin, end, first_step, last_step;
  };
  std::vector<Block> by_offset;
  Placement placement{std::vector<size_t>(lifetimes.size())};
  for (size_t index : by_size) {
    const auto [bytes, first_step, last_step] = lifetimes[index];
    if (bytes == 0) break;
    size_t begin = 0;
    for (const Block& block : by_offset) {
      if (block.begin >= begin + bytes) break;
      if (block.first_step <= last_step && first_step <= block.last_step) {
        begin = std::max(begin, block.end);
      }
    }
    const Block block{begin, begin + aligned(bytes), first_step, last_step};
    by_offset.insert(std::partition_point(by_offset.begin(), by_offset.end(),
                                          [&](const Block& other) { return other.begin < begin; }),
                     block);
    placement.offsets[index] = begin;
    placement.total_bytes = std::max(placement.total_bytes, block.end);
  }
  return placement;
}

}  // namespace bridge

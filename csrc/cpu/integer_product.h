// Declares the matrix product of quantised values, whose sums are exact. It never uses vpmaddubsw,
// which saturates at 16 bits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/plan.h"

namespace bridge::tiles {

// One instruction multiplies a group of consecutive terms and adds them up. A group has 32 bits.
inline constexpr int64_t kGroupBytes = 4;

enum class Terms {
  kBytes,   // four: unsigned on the left, and signed on the right
  kWords,   // two of 16 bits
  kFloats,  // one, for weights that turn out not to be whole numbers. The sums are floats too
};

// Says whether the CPU has VNNI for its widest vectors.
bool has_vnni();

// A row of the left operand is in pieces, such as the lines of a window. It has `groups` groups at
// `left + rows[i] + piece`, for each of the `pieces`.
struct GroupedProduct {
  const std::byte* left;
  const int64_t* rows;
  int64_t row_count;
  const Dims& pieces;
  int64_t groups;
  const std::byte* right;  // [panel][group][column]
  int64_t columns;
  int32_t* sums;  // [row][kColumns]
};

void multiply(Terms terms, const GroupedProduct& product);

}  // namespace bridge::tiles

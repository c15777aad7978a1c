// Implements matrix products with a non-constant right operand that have few rows or are
// small. With few rows, reading that operand is most of the cost, and oneDNN reads it by
// columns, at half the speed. A small product is as fast in oneDNN, but only after it has
// generated code for the sizes.
#pragma once

#include "core/kernel.h"

namespace bridge::tiles {

// Returns a kernel for a step of `onednn.matmul`, or null if oneDNN is the better choice.
std::unique_ptr<Kernel> own_product(const KernelSpec& spec);

}  // namespace bridge::tiles

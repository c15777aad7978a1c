// Products with a matrix that may change, where they have few rows or are small altogether.
//
// With few rows, reading the matrix is most of the cost, and oneDNN reads it by columns, at half
// the speed. A small product is as fast in oneDNN, but only once that has generated code for its
// sizes.
#pragma once

#include "core/kernel.h"

namespace bridge::tiles {

// For a step of `onednn.matmul`. Null if oneDNN is the better choice.
std::unique_ptr<Kernel> own_product(const KernelSpec& spec);

}  // namespace bridge::tiles

// Products of a few rows with a matrix that may change, as for a short text or a small batch.
//
// Reading the matrix is most of their cost, so packing it does not pay, and oneDNN walks an
// unpacked one by columns. These read it once, in the order of memory.
#pragma once

#include "core/kernel.h"

namespace bridge::tiles {

// For a step of `onednn.matmul`. Null if oneDNN is as fast, or if the layouts do not suit.
std::unique_ptr<Kernel> product_of_few_rows(const KernelSpec& spec);

}  // namespace bridge::tiles

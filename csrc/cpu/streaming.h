// Exposes the product that streams its packed weights to the `layer` kernel.
#pragma once

#include "cpu/packed_matrix.h"

namespace bridge::tiles {

std::unique_ptr<Kernel> make_streaming_product(const KernelSpec& spec,
                                               std::shared_ptr<const PackedMatrix> weights);

}  // namespace bridge::tiles

// The direct convolution with constant weights, for kernels that hand some of their work to it.
#pragma once

#include "core/kernel.h"

namespace bridge::tiles {

std::unique_ptr<Kernel> make_layer(const KernelSpec& spec);

}  // namespace bridge::tiles

// Exposes the direct convolution with constant weights to kernels that delegate steps to it.
#pragma once

#include "core/kernel.h"

namespace bridge::tiles {

std::unique_ptr<Kernel> make_layer(const KernelSpec& spec);

}  // namespace bridge::tiles

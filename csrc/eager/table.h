// Puts the recorder between Paddle's eager mode and its CPU kernels.
#pragma once

#include <string>

#include "eager/kernel.h"

namespace bridge::eager {

// Is done once, for good. Returns what Paddle lacks, if it could not be done.
std::string install();

// Returns null if Paddle has no such kernel for contiguous tensors.
const Kernel* kernel_for(const std::string& name, phi::DataType dtype);

const std::vector<Kernel*>& all_kernels();

}  // namespace bridge::eager

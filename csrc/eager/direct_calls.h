// Autograd and the eager API call a few functions by symbol, and not through the kernel table.
#pragma once

#include <string>
#include <vector>

#include "eager/kernel.h"

namespace bridge::eager {

// Adds the kernels that it makes up. Returns the first symbol that could not be redirected, if any.
std::string redirect_direct_calls(std::vector<Kernel*>& kernels);

}  // namespace bridge::eager

// Puts the recorder between Paddle's eager mode and its CPU kernels.
#pragma once

#include <string>

#include "eager/kernel.h"

namespace bridge::eager {

// Installs the stubs, once and permanently. Returns what Paddle lacks if that fails, or else "".
std::string install();

// Gives a supplied kernel the stub by which eager mode calls it. Returns false if there is none
// left, or if the arguments could not be passed on.
bool give_stub(const std::string& name, phi::DataType dtype, phi::Kernel& supplied);

// Returns the kernel for contiguous tensors of this name and type, or null if Paddle has none.
const Kernel* kernel_for(const std::string& name, phi::DataType dtype);

const std::vector<Kernel*>& all_kernels();

}  // namespace bridge::eager

// Binds `weights.h` to Python, and implements `host::offer`.
#pragma once

#include <pybind11/pybind11.h>

namespace bridge::eager {

void bind_weights(pybind11::module_ module);

}  // namespace bridge::eager

// Binds `weights.h` to Python, and implements `host::offer`.
#pragma once

#include <pybind11/pybind11.h>

namespace bridge::eager {

// Frees the code for weights that have changed or died, if there is any. It needs the GIL.
void drop_stale_code();

void bind_weights(pybind11::module_ module);

}  // namespace bridge::eager

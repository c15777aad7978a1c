// Declares the function that adds the recorder to a Python module.
#pragma once

#include <pybind11/pybind11.h>

namespace bridge::eager {

void bind_recorder(pybind11::module_ module);

}  // namespace bridge::eager

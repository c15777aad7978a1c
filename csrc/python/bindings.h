// Declares the Python bindings that the CPU and GPU extension modules share.
#pragma once

#include <pybind11/pybind11.h>

namespace bridge {

// Adds the plan, the executable and the dispatcher to a backend's module.
void bind_executor(pybind11::module_& module);

}  // namespace bridge

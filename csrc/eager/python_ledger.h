// Binds `ledger.h` to Python.
#pragma once

#include <pybind11/pybind11.h>

namespace bridge::eager {

void bind_ledger(pybind11::module_ module);

}  // namespace bridge::eager

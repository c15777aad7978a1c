// Implements `host.h` by calling the methods of a Python object.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <string>
#include <vector>

namespace bridge::eager::host {

void connect(pybind11::object callbacks);

// A file whose path contains one of these is not the user's.
void set_framework_folders(std::vector<std::string> folders);

// Runs a callback with the GIL and without recording, and postpones any exception.
void with_python(const std::function<void()>& callback);

// Raises the exception of a callback, which could not travel through Paddle's own frames.
void raise_postponed();

}  // namespace bridge::eager::host

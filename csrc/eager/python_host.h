// Implements `host.h` by calling the methods of a Python object.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <string>
#include <vector>

namespace bridge::eager::host {

// Sets that object. Code in `framework_folders` does not count as the user's.
void connect(pybind11::object callbacks, std::vector<std::string> framework_folders);

// Runs a callback with the GIL and without recording, and postpones any exception.
void with_python(const std::function<void()>& callback);

// Raises the exception of a callback, which could not travel through Paddle's own frames.
void raise_postponed();

}  // namespace bridge::eager::host

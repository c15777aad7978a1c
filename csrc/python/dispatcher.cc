#include "python/dispatcher.h"

#include <cstring>

#include "python/arrays.h"

namespace py = pybind11;

namespace bridge {

Dispatcher::~Dispatcher() {
  const py::gil_scoped_acquire gil;
  on_miss_ = {};
}

void Dispatcher::set_executables(Executables executables) {
  std::atomic_store(&executables_, std::make_shared<const Executables>(std::move(executables)));
}

void Dispatcher::run(const std::vector<Tensor>& inputs, const AllocateOutput& allocate) {
  const auto executables = std::atomic_load(&executables_);
  for (const auto& executable : *executables) {
    try {
      if (executable->try_run(inputs, allocate)) return;
    } catch (const KernelUnavailable&) {
      // Another executable may do without that kernel. If none does, Python reports it.
    }
  }
  run_in_python(inputs, allocate);
}

void Dispatcher::run_in_python(const std::vector<Tensor>& inputs, const AllocateOutput& allocate) {
  const py::gil_scoped_acquire gil;
  try {
    py::list arrays;
    for (const Tensor& input : inputs) arrays.append(as_array(input));
    size_t index = 0;
    for (const py::handle result : on_miss_(arrays)) {
      const auto array = result.cast<py::array>();
      const Tensor tensor = as_tensor(array);
      void* output = allocate(index++, tensor.dtype, tensor.shape);
      if (array.nbytes() > 0) std::memcpy(output, tensor.data, array.nbytes());
    }
  } catch (py::error_already_set& error) {
    // The way back leads through Paddle, which knows only C++ exceptions.
    const std::string message = py::str(error.value());
    if (error.matches(PyExc_ValueError)) throw std::invalid_argument(message);
    if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    throw std::runtime_error(message);
  }
}

}  // namespace bridge

#include "eager/python_host.h"

#include <frameobject.h>
#include <malloc.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "eager/ledger.h"
#include "eager/recorder.h"

namespace py = pybind11;

namespace bridge::eager::host {
namespace {

py::handle callbacks;
auto& framework_folders = *new std::vector<std::string>;
thread_local py::error_already_set* postponed = nullptr;

}  // namespace

bool is_users(std::string_view file) {
  return std::none_of(framework_folders.begin(), framework_folders.end(),
                      [&](const std::string& folder) { return file.find(folder) != file.npos; });
}

void connect(py::object object) { callbacks = object.release(); }

void set_framework_folders(std::vector<std::string> folders) {
  if (framework_folders.empty()) framework_folders = std::move(folders);  // others may be reading
}

void with_python(const std::function<void()>& callback) {
  const Suspension suspension;
  const py::gil_scoped_acquire gil;
  bool is_interrupted = false;
  try {
    callback();
  } catch (py::error_already_set& error) {
    is_interrupted = error.matches(PyExc_KeyboardInterrupt);
    if (!is_interrupted && !postponed) postponed = new py::error_already_set(std::move(error));
  }
  // This waits until the traceback is freed, as a finalizer that it runs would swallow the signal.
  if (is_interrupted) PyErr_SetInterrupt();
}

void raise_postponed() {
  if (const std::unique_ptr<py::error_already_set> error{std::exchange(postponed, nullptr)})
    throw *error;
}

bool is_python_thread() { return PyGILState_GetThisThreadState() != nullptr; }

bool holds_gil() { return Py_IsInitialized() && PyGILState_Check(); }

std::string users_line() {
  const py::gil_scoped_acquire gil;
  const py::error_scope keeps_the_current_error;
  const bool was_collecting = PyGC_Disable();  // making a frame object could start a collection
  std::string line;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame && line.empty()) {
    auto* const current = reinterpret_cast<PyFrameObject*>(frame.ptr());
    PyCodeObject* const code = PyFrame_GetCode(current);
    const char* const file = PyUnicode_AsUTF8(code->co_filename);
    if (!file) PyErr_Clear();  // the name is not UTF-8
    if (file && is_users(file))
      line = file + (":" + std::to_string(PyFrame_GetLineNumber(current)));
    Py_DECREF(code);
    frame =
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(current)));
  }
  if (was_collecting) PyGC_Enable();
  return line;
}

void classify(const Kernel& described) {
  if (!callbacks) return;  // a supplied kernel is called even if the recorder is not installed
  const ledger::Span span({ledger::Share::kCompiling, "a kernel's translator"});
  with_python([&] {
    std::vector<bool> lists;
    for (const auto* slots : {&described.inputs, &described.outputs}) {
      for (const Kernel::Slot slot : *slots) lists.push_back(is_list(slot));
    }
    const py::object answer =
        callbacks.attr("classify")(described.name, described.is_strided, described.inputs.size(),
                                   described.attributes.size(), lists);
    if (described.is_classified) return;  // by another thread, meanwhile
    auto& kernel = const_cast<Kernel&>(described);
    kernel.kind = static_cast<Kernel::Kind>(answer.attr("kind").cast<int>());
    kernel.attribute_names = answer.attr("attributes").cast<std::vector<std::string>>();
    for (const py::handle varies : answer.attr("varies")) {
      kernel.varies.push_back(static_cast<Varies>(varies.cast<int>()));
    }
    kernel.applies_weight = answer.attr("applies_weight").cast<bool>();
    kernel.makes_image = answer.attr("makes_image").cast<bool>();
    kernel.writes_a_part = answer.attr("writes_a_part").cast<bool>();
    kernel.is_gradient = answer.attr("is_gradient").cast<bool>();
    kernel.is_optimizer = answer.attr("is_optimizer").cast<bool>();
    kernel.is_classified = true;
  });
}

void compile(Request request) {
  if (request.signature.settings() != settings.id) return;  // they have changed since it ran
  const ledger::Span span({ledger::Share::kCompiling, "a trace", {}, {}, request.line});
  // Paddle's kernels have left the heap at their peak, which the compiler's and the engine's own
  // memory would add to.
  malloc_trim(0);
  with_python([&] { callbacks.attr("compile")(std::move(request)); });
  malloc_trim(0);
}

void compare(Comparison comparison) {
  with_python([&] { callbacks.attr("compare")(std::move(comparison)); });
}

void note_iteration() {
  with_python([] { callbacks.attr("note_iteration")(); });
}

void object_to(const Kernel& kernel) {
  with_python([&] { callbacks.attr("object_to")(kernel.name); });
}

}  // namespace bridge::eager::host

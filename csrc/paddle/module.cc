// Defines the `_engine_op` extension module: the custom ops and the recorder.
#include "eager/module.h"

#include "eager/python_weights.h"
#include "eager/weights.h"
#include "paddle/ops.h"
#include "paddle/utils/pybind.h"

namespace bridge {
namespace {

std::shared_ptr<Caller> make_caller(const py::capsule& capsule,
                                    std::shared_ptr<eager::Specialisations> specialisations) {
  void* held = PyCapsule_GetPointer(capsule.ptr(), kRunnableCapsule);
  if (!held) throw py::error_already_set();
  return std::make_shared<Caller>(*static_cast<std::shared_ptr<Runnable>*>(held),
                                  std::move(specialisations));
}

// Runs a segment and converts its results. Paddle's own conversion would turn a tensor with no
// elements into None.
py::list run(const Caller& caller, std::vector<paddle::Tensor> operands, size_t first_state) {
  std::vector<paddle::Tensor> results;
  try {
    const py::gil_scoped_release no_gil;
    results = caller.run(std::move(operands), first_state);
  } catch (const std::nested_exception& from_python) {
    from_python.rethrow_nested();
  }
  py::list tensors;
  for (const paddle::Tensor& result : results) {
    tensors.append(py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(result)));
  }
  return tensors;
}

}  // namespace
}  // namespace bridge

PYBIND11_MODULE(_engine_op, module) {
  py::class_<bridge::Caller, std::shared_ptr<bridge::Caller>>(module, "Caller")
      .def(py::init(&bridge::make_caller))
      .def("run", bridge::run)
      .def("attach", bridge::attach);
  module.def("define_engine_op", bridge::define_engine_op);
  module.def("define_autograd_op", bridge::define_autograd_op);
  module.def("mark_registered", bridge::mark_registered);
  module.def("clear_gradient", bridge::clear_gradient);
  module.def("snapshot", bridge::snapshot);
  module.def("holding", bridge::holding);
  bridge::eager::bind_weights(module.def_submodule("weights"));
  bridge::eager::bind_recorder(module.def_submodule("recorder"));
}

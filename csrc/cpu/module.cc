// Defines the `_cpu` extension module: the executor with the CPU device and its kernels.
#include <pybind11/stl.h>

#include "cpu/device.h"
#include "cpu/machine_code.h"
#include "cpu/simd.h"
#include "onednn/instructions.h"
#include "python/bindings.h"

namespace py = pybind11;

PYBIND11_MODULE(_cpu, module) {
  module.doc() = "The executor, with oneDNN and generated loops as its kernels.";
  bridge::bind_executor(module);
  module.def("has_bfloat16", [] { return bridge::onednn::has(dnnl::cpu_isa::avx512_core_bf16); });
  module.def("is_bfloat16_slow", &bridge::onednn::is_bfloat16_slow);
  module.def("vector_lanes", &bridge::tiles::native_lanes);
  module.def("cpu_signature", &bridge::cpu_signature);
  module.def("load_machine_code", &bridge::load_machine_code, py::arg("object"), py::arg("entry"));
  py::class_<bridge::CpuDevice, bridge::Device, std::shared_ptr<bridge::CpuDevice>>(
      module, "CpuDevice", py::module_local())
      .def(py::init<int>(), py::arg("threads"))
      .def("shrink", &bridge::CpuDevice::shrink)
      .def("team_size", &bridge::CpuDevice::team_size);
}

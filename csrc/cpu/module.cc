#include "cpu/device.h"
#include "onednn/instructions.h"
#include "python/bindings.h"

namespace py = pybind11;

PYBIND11_MODULE(_cpu, module) {
  module.doc() = "The executor, with oneDNN and generated loops as its kernels.";
  bridge::bind_executor(module);
  module.def("has_bfloat16", [] { return bridge::onednn::has(dnnl::cpu_isa::avx512_core_bf16); });
  py::class_<bridge::CpuDevice, bridge::Device, std::shared_ptr<bridge::CpuDevice>>(
      module, "CpuDevice", py::module_local())
      .def(py::init<int>(), py::arg("threads"))
      .def("shrink", &bridge::CpuDevice::shrink)
      .def("team_size", &bridge::CpuDevice::team_size);
}

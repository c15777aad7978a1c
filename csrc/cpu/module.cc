// Defines the `_cpu` extension module: the executor with the CPU device and its kernels.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "cpu/device.h"
#include "cpu/machine_code.h"
#include "cpu/mapped_file.h"
#include "cpu/simd.h"
#include "onednn/instructions.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace {

std::string_view bytes_of(const py::array& x) {
  return {static_cast<const char*>(x.data()), static_cast<size_t>(x.nbytes())};
}

py::buffer_info buffer_of(const bridge::MappedFile& file) {
  return {reinterpret_cast<const uint8_t*>(file.bytes().data()), py::ssize_t(file.bytes().size())};
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.doc() = "The executor, with oneDNN and generated loops as its kernels.";
  bridge::bind_executor(module);
  module.def("has_bfloat16", [] { return bridge::onednn::has(dnnl::cpu_isa::avx512_core_bf16); });
  module.def("is_bfloat16_slow", &bridge::onednn::is_bfloat16_slow);
  module.def("vector_lanes", &bridge::tiles::native_lanes);
  module.def("cpu_signature", &bridge::cpu_signature);
  module.def("load_machine_code", &bridge::load_machine_code, py::arg("object"), py::arg("entry"));
  module.def("release_pages", [](const py::array& x) { bridge::release_pages(bytes_of(x)); });
  py::class_<bridge::MappedFile>(module, "MappedFile", py::buffer_protocol())
      .def(py::init<int, size_t>(), py::arg("descriptor"), py::arg("size"))
      .def_buffer(buffer_of);
  py::class_<bridge::CpuDevice, bridge::Device, std::shared_ptr<bridge::CpuDevice>>(
      module, "CpuDevice", py::module_local())
      .def(py::init<int>(), py::arg("threads"))
      .def("shrink", &bridge::CpuDevice::shrink)
      .def("team_size", &bridge::CpuDevice::team_size);
}

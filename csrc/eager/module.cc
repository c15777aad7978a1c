// Implements the recorder's Python bindings.
#include "eager/module.h"

#include <pybind11/stl.h>

#include <unordered_set>

#include "eager/descriptions.h"
#include "eager/direct_calls.h"
#include "eager/half_kernels.h"
#include "eager/python_host.h"
#include "eager/python_ledger.h"
#include "eager/python_weights.h"
#include "eager/recorder.h"
#include "eager/schema.h"
#include "eager/statistics.h"
#include "eager/supplied.h"
#include "eager/table.h"
#include "paddle/tensors.h"
#include "paddle/utils/pybind.h"

namespace bridge::eager {
namespace {

// Unwraps a tensor by hand: Paddle's pybind11 shares no types with ours, but has the same layout.
phi::DenseTensor& as_dense(py::handle object) {
  const auto* instance = reinterpret_cast<const py::detail::instance*>(object.ptr());
  return *static_cast<phi::DenseTensor*>(instance->simple_value_holder[0]);
}

[[noreturn]] void raise(common::ErrorCode code, const std::string& message) {
  if (code == common::ErrorCode::INVALID_ARGUMENT) throw py::value_error(message);
  if (code == common::ErrorCode::OUT_OF_RANGE) throw py::index_error(message);
  throw std::runtime_error(message);
}

// Runs these threads' traces, and raises any error that is pending for this thread.
void settle(Threads threads, const std::string& cause) {
  Recorder* const recorder = Suspension::depth ? nullptr : Recorder::of_this_thread();
  if (!recorder) return;
  if (threads || recorder->is_behind()) {
    try {
      const py::gil_scoped_release no_gil;
      if (threads) recorder->flush(threads, cause);
      recorder->catch_up();
    } catch (const common::enforce::EnforceNotMet& error) {
      raise(error.code(), error.simple_error_str());
    }
  }
  drop_stale_code();
  host::raise_postponed();
}

void flush(const std::string& cause) {
  if (const Recorder* recorder = Recorder::of_this_thread()) settle(recorder->bit(), cause);
}

// Calls a method that copies from the tensor, after running the traces that write it.
py::object read(const py::function& method, const paddle::Tensor& tensor, const py::args& args,
                const py::kwargs& kwargs) {
  const Memory* const memory = tensor.is_dense_tensor() ? Memory::of(dense(tensor)) : nullptr;
  settle(memory ? memory->writers.load() : 0, "a result is read");
  if (const auto failure = memory ? memory->failure : nullptr) {
    throw std::runtime_error("this tensor was never computed, because " + *failure);
  }
  if (memory && memory->is_on_device()) {
    const py::gil_scoped_release no_gil;
    memory->row_major(Access::kRead);  // the barrier would too, but cannot raise an error
  }
  const OnlyReading only_reading;
  return method(*args, **kwargs);
}

py::tuple collect_statistics() {
  py::list fallbacks;
  for (const Kernel* kernel : all_kernels()) {
    for (size_t reason = 0; reason < std::size(kReasons); ++reason) {
      const int64_t count = kernel->left_to_paddle[reason];
      if (count) fallbacks.append(py::make_tuple(kernel->name, kReasons[reason], count));
    }
  }
  return py::make_tuple(statistics.calls_in_engine.load(), statistics.engine_nanoseconds * 1e-9,
                        statistics.paddle_nanoseconds * 1e-9, fallbacks, statistics.flushes());
}

void configure(bool is_on, int64_t id, bool is_checking, bool is_strict, int background_threads,
               bool appends_in_place, bool is_for_gpu) {
  settings.is_on = false;
  flush_all();
  settings.id = id;
  settings.is_checking = is_checking;
  settings.is_strict = is_strict;
  settings.background_threads = background_threads;
  settings.appends_in_place = appends_in_place;
  settings.is_for_gpu = is_for_gpu;
  settings.is_on = is_on;
}

void add_variant(const Request& request, int64_t id, const py::capsule& code,
                 std::shared_ptr<Specialisations> specialisations, std::vector<int32_t> sources,
                 std::vector<int32_t> sizes, std::vector<std::pair<int32_t, bool>> scalars,
                 std::vector<int64_t> constants) {
  Variant::Pattern pattern{std::move(sources), std::move(constants), std::move(sizes),
                           std::move(scalars)};
  const auto& runnable = *code.get_pointer<std::shared_ptr<Runnable>>();
  answer(request.signature,
         std::make_shared<Variant>(id, std::move(pattern), runnable, std::move(specialisations)));
}

std::unordered_set<const Memory*> adopt_all(const std::vector<paddle::Tensor>& tensors) {
  std::unordered_set<const Memory*> adopted;
  for (const paddle::Tensor& tensor : tensors) {
    if (tensor.is_dense_tensor() && has_bytes(&dense(tensor)))
      adopted.insert(Memory::adopt(dense(tensor)));
  }
  return adopted;
}

// Freezes those of a request's inputs that are among these parameters, and returns them by
// position.
std::map<size_t, std::shared_ptr<Frozen>> freeze(const Request& request,
                                                 const std::vector<paddle::Tensor>& parameters) {
  const std::unordered_set<const Memory*> known = adopt_all(parameters);
  std::map<size_t, std::shared_ptr<Frozen>> weights;
  for (size_t i = 0; i < request.inputs.size(); ++i) {
    const std::shared_ptr<Memory> memory = request.inputs[i].lock();
    if (memory && known.count(memory.get())) weights[i] = memory->freeze(memory->version());
  }
  return weights;
}

}  // namespace

void bind_recorder(py::module_ module) {
  const py::call_guard<py::gil_scoped_release> no_gil;
  py::class_<Request>(module, "Request")
      .def_property_readonly("structure", [](const Request& r) { return r.signature.hash; })
      .def_readonly("samples", &Request::samples)
      .def_readonly("line", &Request::line)
      .def("describe", [](const Request& r) { return describe(r.trace, r.signature); })
      .def_property_readonly("is_chunk", [](const Request& r) { return r.trace.is_chunk; })
      .def_property_readonly("may_have_weights",
                             [](const Request& r) {
                               const auto lives = [](const auto& x) { return !x.expired(); };
                               return std::any_of(r.inputs.begin(), r.inputs.end(), lives);
                             })
      .def("freeze", freeze)
      .def("add_variant", add_variant)
      .def("close", [](const Request& request) { answer(request.signature, nullptr); });
  py::class_<Comparison>(module, "Comparison")
      .def_property_readonly("variant", [](const Comparison& c) { return c.variant->id; })
      .def_property_readonly("numbers", [](const Comparison& c) { return c.signature.numbers; })
      .def("describe", [](const Comparison& c) { return describe(c.trace, c.signature); })
      .def("replay", replay_for_check);

  module.def("install", [](py::object callbacks, std::vector<std::string> framework_folders) {
    host::connect(std::move(callbacks));
    host::set_framework_folders(std::move(framework_folders));
    const std::string missing = install();
    is_barrier_installed = missing.empty();
    return missing;
  });
  module.def("configure", configure, no_gil, py::arg("is_on"), py::arg("id") = 0,
             py::arg("is_checking") = false, py::arg("is_strict") = false,
             py::arg("background_threads") = 0, py::arg("appends_in_place") = false,
             py::arg("is_for_gpu") = false);
  module.def("supply_half_kernels", supply_half_kernels);
  module.def("offer_supplied_kernels", offer_supplied_kernels);
  module.def("ignore_costs", [](bool is_on) { settings.ignores_costs = is_on; });
  module.def("adopt", [](const std::vector<paddle::Tensor>& tensors) { adopt_all(tensors); });
  module.def("adopt_dense", [](py::handle tensor) {
    if (has_bytes(&as_dense(tensor))) Memory::adopt(as_dense(tensor));
  });
  module.def("flush", flush);
  module.def("read", read);
  module.def("index", [](py::handle method, py::handle tensor, py::handle index) {
    const Indexing indexing;
    return method(tensor, index);
  });
  module.def("lend", [](py::handle from, py::handle to) { as_dense(to) = lend(as_dense(from)); });
  module.def("expose", [](py::handle tensor) { expose(as_dense(tensor)); });
  module.def("suspend", [](int change) { Suspension::depth += change; });
  module.def("before_fork", [] { ++settings.forks, flush_all(), fetch_all(); }, no_gil);
  module.def("after_fork_in_parent", [] { --settings.forks; });
  module.def("after_fork_in_child", after_fork_in_child);
  module.def("schema_of", schema_of);
  module.def("decline", decline);
  module.def("least_recently_used", least_recently_used);
  module.def("forget", forget);
  module.def("statistics", collect_statistics);
  bind_ledger(module.def_submodule("ledger"));
}

}  // namespace bridge::eager

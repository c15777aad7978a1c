#include "eager/python_weights.h"

#include <pybind11/stl.h>

#include "eager/host.h"
#include "eager/python_host.h"

namespace py = pybind11;

namespace bridge::eager {
namespace {

py::handle take_offer, drop_stale;
std::atomic<bool> is_drop_pending = false;

// Has Python's main thread drop the stale code soon, so that a deleted model's memory is freed. If
// that thread is blocked, the next to read a tensor does it.
void request_drop() {
  if (is_drop_pending.exchange(true)) return;
  Py_AddPendingCall([](void*) { return drop_stale_code(), 0; }, nullptr);
}

}  // namespace

void drop_stale_code() {
  if (is_drop_pending.exchange(false)) host::with_python([] { drop_stale(); });
}

void host::offer(Offer offer) {
  with_python([&] { take_offer(offer.id, offer.sightings, offer.weights); });
}

void bind_weights(py::module_ module) {
  py::class_<Frozen, std::shared_ptr<Frozen>>(module, "Frozen", py::buffer_protocol())
      .def_buffer([](const Frozen& frozen) {
        return py::buffer_info(static_cast<const uint8_t*>(frozen.bytes->ptr()),
                               frozen.bytes->size());
      })
      .def_readonly("version", &Frozen::version)
      .def_readonly("is_trained", &Frozen::is_trained)
      .def_property_readonly("is_stale", [](const Frozen& f) { return f.is_stale.load(); });
  py::class_<Specialisations, std::shared_ptr<Specialisations>>(module, "Specialisations")
      .def(py::init<int64_t, std::vector<size_t>>())
      .def("add",
           [](Specialisations& self, Versions versions, const py::capsule& code) {
             self.add(std::move(versions), *code.get_pointer<std::shared_ptr<Runnable>>());
           })
      .def("drop", &Specialisations::drop)
      .def("set_patience", [](Specialisations& self, int64_t calls) { self.patience = calls; })
      .def("set_has_general_code",
           [](Specialisations& self, bool has) { self.has_general_code = has; });
  module.def("connect", [](py::function on_offer, py::function on_drop) {
    take_offer = on_offer.release();
    drop_stale = on_drop.release();
    on_stale = request_drop;
  });
  module.def("disconnect", [] { on_stale = nullptr; });
}

}  // namespace bridge::eager

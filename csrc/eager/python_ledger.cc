#include "eager/python_ledger.h"

#include <pybind11/stl.h>

#include "eager/interpreters.h"
#include "eager/ledger.h"
#include "eager/python_host.h"

namespace py = pybind11;

namespace bridge::eager {
namespace {

// This is a span as a context manager, at the user's present line.
struct Block {
  int share;
  std::string op, reason;
  std::unique_ptr<ledger::Span> span;

  void enter() {
    const std::string line = host::users_line();
    const ledger::Label label{static_cast<ledger::Share>(share), op, reason, {}, line};
    span = std::make_unique<ledger::Span>(label);
  }
};

py::list list_accounts() {
  py::list rows;
  for (const auto& [number, label, total] : ledger::accounts()) {
    rows.append(py::make_tuple(static_cast<int>(label.share), label.op, label.reason, label.flush,
                               label.line, total.count, total.nanoseconds));
  }
  return rows;
}

}  // namespace

void bind_ledger(py::module_ module) {
  py::class_<Block>(module, "Span")
      .def(py::init([](int share, std::string op, std::string reason) {
        return Block{share, std::move(op), std::move(reason), nullptr};
      }))
      .def("__enter__", &Block::enter)
      .def("__exit__", [](Block& block, const py::args&) { block.span.reset(); });
  py::class_<ledger::LapTimer>(module, "LapTimer")
      .def(py::init<>())
      .def("lap", [](ledger::LapTimer& timer) {
        if (ledger::has_unplaced()) ledger::place(host::users_line());
        const std::vector<int64_t> numbers = timer.lap();
        return py::bytes(reinterpret_cast<const char*>(numbers.data()),
                         numbers.size() * sizeof(int64_t));
      });
  module.def("install", [](std::vector<std::string> framework_folders) {
    host::set_framework_folders(std::move(framework_folders));
    return time_interpreters();
  });
  module.def("keep", [](bool is_on) { ledger::is_on = is_on; });
  module.def("blame", ledger::blame);
  module.def("accounts", list_accounts);
  module.def("users_line", host::users_line);
}

}  // namespace bridge::eager

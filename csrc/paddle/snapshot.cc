// Encodes everything that a program's text depends on as numbers. Paddle interns each type and
// attribute permanently and never reuses an op's id, so addresses and ids identify the contents.
#include "paddle/ops.h"
#include "paddle/pir/include/core/block.h"
#include "paddle/pir/include/core/operation.h"
#include "paddle/pir/include/core/program.h"

namespace bridge {
namespace {

class Snapshot {
 public:
  explicit Snapshot(const pir::Block& block) { add(block); }

  pybind11::bytes bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(uintptr_t)};
  }

 private:
  void add(uintptr_t word) { words_.push_back(word); }
  void add(const void* address) { add(reinterpret_cast<uintptr_t>(address)); }
  void add(const std::string& name) { add(std::hash<std::string>()(name)); }
  void add(pir::Value value) { add(value.impl()), add(value ? value.type().storage() : nullptr); }

  void add(const pir::Block& block) {
    add(block.size());
    for (const pir::Value& argument : block.args()) add(argument);
    for (const auto& [name, argument] : block.kwargs()) add(name), add(argument);
    for (const pir::Operation& op : block) add(op);
  }

  void add(const pir::Operation& op) {
    add(op.id());
    for (const auto& [name, attribute] : op.attributes()) add(name), add(attribute.storage());
    for (uint32_t i = 0; i < op.num_operands(); ++i) add(op.operand_source(i).impl());
    for (uint32_t i = 0; i < op.num_results(); ++i) add(op.result(i));
    for (uint32_t i = 0; i < op.num_regions(); ++i) {
      for (const pir::Block& block : op.region(i)) add(block);
    }
  }

  std::vector<uintptr_t> words_;
};

}  // namespace

// Unwraps the program by hand: Paddle's pybind11 shares no types with ours, but has
// the same layout.
pybind11::bytes snapshot(pybind11::handle program) {
  const auto* object = reinterpret_cast<const pybind11::detail::instance*>(program.ptr());
  return Snapshot(*static_cast<pir::Program*>(object->simple_value_holder[0])->block()).bytes();
}

}  // namespace bridge

#include "core/kernel.h"

namespace bridge {
namespace {

std::map<std::string, KernelFactory>& factories() {
  static std::map<std::string, KernelFactory> by_name;
  return by_name;
}

}  // namespace

std::optional<Layout> KernelSpec::optional_operand(const std::string& name) const {
  for (size_t slot = 0; slot < step_.operands.size(); ++slot) {
    const Operand& operand = step_.operands[slot];
    if (operand.name == name) {
      return Layout{slot, operand.dtype, dims_[operand.shape], dims_[operand.strides]};
    }
  }
  return std::nullopt;
}

void register_kernel(const std::string& name, KernelFactory factory) {
  factories().emplace(name, factory);
}

std::unique_ptr<Kernel> make_kernel(const Step& step, const DimValues& dims) {
  const auto found = factories().find(step.kernel);
  if (found == factories().end()) throw std::logic_error("no kernel is named " + step.kernel);
  return found->second(KernelSpec(step, dims));
}

}  // namespace bridge

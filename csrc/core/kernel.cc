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
    if (operand.name != name) continue;
    Layout layout{slot, operand.dtype, dims_[operand.shape], dims_[operand.strides]};
    if (const Buffer& buffer = plan_.buffers[operand.buffer];
        buffer.home == Buffer::Home::kConstant) {
      layout.constant =
          plan_.constants[buffer.index].data() + dims_[operand.offset] * size_of(operand.dtype);
    }
    return layout;
  }
  return std::nullopt;
}

void register_kernel(const std::string& name, KernelFactory factory) {
  if (!factories().emplace(name, factory).second)
    throw std::logic_error("two kernels are named " + name);
}

std::unique_ptr<Kernel> make_kernel(const Plan& plan, const Step& step, const DimValues& dims) {
  const auto found = factories().find(step.kernel);
  if (found == factories().end()) throw std::logic_error("no kernel is named " + step.kernel);
  return found->second(KernelSpec(plan, step, dims));
}

}  // namespace bridge

// Stops a run whose data is invalid.
#include "core/kernel.h"

namespace bridge {
namespace {

class Check : public Kernel {
 public:
  explicit Check(const KernelSpec& spec)
      : failed_(spec.operand("failed").slot),
        culprit_(spec.operand("culprit").slot),
        message_(spec.setting<std::string>("message")) {}

  void run(void* const* operands, std::byte*) override {
    if (!*static_cast<const bool*>(operands[failed_])) return;
    const int64_t culprit = *static_cast<const int64_t*>(operands[culprit_]);
    throw std::invalid_argument(message_ + ", but got " + std::to_string(culprit));
  }

 private:
  const size_t failed_;
  const size_t culprit_;
  const std::string message_;
};

const Registered<Check> check("check");

}  // namespace
}  // namespace bridge

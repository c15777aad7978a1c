// Defines the kernel, which is a step bound to known sizes, and the registry of kernel factories.
#pragma once

#include <memory>
#include <string>

#include "core/plan.h"

namespace bridge {

// Describes one operand of a kernel. `slot` is its position among the pointers that `run` receives.
struct Layout {
  size_t slot;
  DType dtype;
  Dims shape;
  Dims strides;
  const void* constant = nullptr;  // its elements in host memory, if they never change
};

// Gives a kernel's constructor the operands and settings of its step, with every size evaluated.
class KernelSpec {
 public:
  KernelSpec(const Plan& plan, const Step& step, const DimValues& dims)
      : plan_(plan), step_(step), dims_(dims) {}

  std::optional<Layout> optional_operand(const std::string& name) const;
  Layout operand(const std::string& name) const { return optional_operand(name).value(); }
  Dims dims(const std::string& name) const { return dims_[step_.dims.at(name)]; }
  int64_t dim(const std::string& name) const { return dims(name).at(0); }

  template <typename T>
  const T& setting(const std::string& name) const {
    return std::get<T>(step_.settings.at(name));
  }

  template <typename T>
  T setting_or(const std::string& name, T otherwise) const {
    return step_.settings.count(name) ? setting<T>(name) : otherwise;
  }

  // Says whether another kernel than the one that the step names may take it over.
  bool may_delegate() const { return setting_or<int64_t>("may_delegate", 1); }

 private:
  const Plan& plan_;
  const Step& step_;
  const DimValues& dims_;
};

// An instance executes one step. Only one run uses it at a time, so it may keep handles that it
// rebinds on each call.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(void* const* operands, std::byte* scratch) = 0;
  virtual size_t scratch_bytes() const { return 0; }
  // Returns an estimate of the memory taken by the code and tables that it keeps for its sizes.
  virtual size_t retained_bytes() const { return 0; }
  // Returns the name of the code that runs, if a kernel's factory can hand a step over to it.
  virtual std::string name() const { return {}; }
  // Returns which of the kernel's or its library's implementations was chosen, if it has several.
  virtual std::string implementation() const { return {}; }
};

using KernelName = std::pair<std::string, std::string>;  // with its implementation
using KernelFactory = std::unique_ptr<Kernel> (*)(const KernelSpec&);

void register_kernel(const std::string& name, KernelFactory factory);
std::unique_ptr<Kernel> make_kernel(const Plan& plan, const Step& step, const DimValues& dims);

// Registers a kernel: `const Registered<Foo> foo("foo");` at namespace scope lets steps name it.
template <typename K>
struct Registered {
  explicit Registered(const std::string& name) {
    register_kernel(name, [](const KernelSpec& spec) -> std::unique_ptr<Kernel> {
      return std::make_unique<K>(spec);
    });
  }
};

}  // namespace bridge

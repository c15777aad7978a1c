// Supplies CPU kernels that Paddle lacks. They are in its table only while the bridge is on, where
// every entry point finds them. The recorder treats them like Paddle's own.
#pragma once

#include <string>

#include "paddle/phi/core/kernel_registry.h"

namespace bridge::eager {

// Adds a kernel for a type, or replaces Paddle's. It has the signature of `model`. Call this before
// the kernels are first offered, such as from the initialiser of a constant.
void supply(const std::string& name, phi::DataType dtype, const phi::Kernel& model,
            phi::KernelFn function);

// Does the same for a function that is written like one of Paddle's kernels. It returns true, for
// use as in `const bool is_supplied = supply<function>("name", {phi::DataType::FLOAT32});`.
template <auto function>
bool supply(const std::string& name, std::initializer_list<phi::DataType> dtypes) {
  for (const phi::DataType dtype : dtypes) {
    phi::Kernel model;
    const phi::KernelKey key(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, dtype);
    phi::KernelArgsParseFunctor<decltype(function)>::Parse(key, model.mutable_args_def());
    supply(name, dtype, model, phi::KernelImpl<decltype(function), function>::Compute);
  }
  return true;
}

// Puts the supplied kernels into Paddle's table, or restores it.
void offer_supplied_kernels(bool is_wanted);

// Call this after changing Paddle's table while they are in it, so that restoring keeps the change.
void note_changed_table();

}  // namespace bridge::eager

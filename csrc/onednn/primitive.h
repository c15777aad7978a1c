// Defines the base class of oneDNN kernels, which binds operands and reorders those whose layout is
// not the primitive's.
#pragma once

#include <dnnl.hpp>
#include <vector>

#include "core/kernel.h"

namespace bridge::onednn {

using Desc = dnnl::memory::desc;

const dnnl::engine& engine();

// Returns a descriptor of the operand with its actual strides.
Desc describe(const Layout& layout);
// Returns a descriptor of the same sizes that lets the primitive choose the layout.
Desc any_layout(const Desc& desc);
Desc row_major(const Desc& desc);
Desc channels_last(const Desc& desc);

// Returns the shared packed copy of a constant, with this shape and format. See `packed`.
std::shared_ptr<const dnnl::memory> packed_as(const Layout& constant, const Dims& shape,
                                              dnnl::memory::format_tag format,
                                              const std::function<void(void*)>& fill = {});

// Returns attributes for strict float32 and a scratchpad in the arena. oneDNN's own scratchpad
// would tie a primitive to one thread.
dnnl::primitive_attr attributes();
// Returns `attributes()` with the step's epilogue: activation(result + residual) * gain + shift.
dnnl::primitive_attr attributes_with_epilogue(const KernelSpec& spec);

// Shrinks oneDNN's primitive cache to the number of primitives that live kernels hold anyway.
void trim_cache();

class Primitive : public Kernel {
 public:
  ~Primitive() override;
  void run(void* const* operands, std::byte* scratch) override;
  size_t scratch_bytes() const override { return scratch_bytes_; }
  size_t retained_bytes() const override;
  std::string implementation() const override { return implementation_; }

 protected:
  // Creates the primitive. Call it first, then `read` or `write` for each of its arguments.
  void use(const dnnl::primitive_desc_base& description);
  void read(int argument, size_t slot, const Desc& actual);
  void write(int argument, size_t slot, const Desc& actual);
  // Binds an input. A constant in another layout is packed now, once, instead of on every call.
  void read(int argument, const Layout& operand);
  void read_residual(const KernelSpec& spec);
  void write(int argument, const Layout& operand) {
    write(argument, operand.slot, describe(operand));
  }

 private:
  struct Call {
    dnnl::primitive primitive;
    std::vector<dnnl_exec_arg_t> arguments;
  };
  // Pairs a memory object with where it points: an operand's slot, or an offset in the scratch.
  using Binding = std::pair<dnnl::memory, size_t>;

  Call make_call(const dnnl::primitive_desc_base& description);
  Call make_reorder(const dnnl::memory& from, const dnnl::memory& to);
  dnnl::memory in_scratch(const Desc& desc);
  // Returns the operand's memory and the primitive's, which are one object if their layouts agree.
  std::pair<dnnl::memory, dnnl::memory> bind(int argument, size_t slot, const Desc& actual);

  dnnl::primitive_desc_base description_;
  dnnl::stream stream_{engine()};
  std::vector<Call> before_, after_;
  Call main_;
  std::vector<Binding> operand_bindings_, scratch_bindings_;
  std::vector<std::shared_ptr<const dnnl::memory>> packed_;
  int primitives_ = 0;
  size_t scratch_bytes_ = 0;
  std::string implementation_;
};

}  // namespace bridge::onednn

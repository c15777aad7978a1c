// The base of every oneDNN kernel: binds operands, and reorders those in another layout.
#pragma once

#include <dnnl.hpp>
#include <vector>

#include "core/kernel.h"

namespace bridge::onednn {

using Desc = dnnl::memory::desc;

const dnnl::engine& engine();

// The operand as it lies in memory.
Desc describe(const Layout& layout);
// The same sizes, in whatever layout the primitive prefers.
Desc any_layout(const Desc& desc);
Desc row_major(const Desc& desc);
Desc channels_last(const Desc& desc);

// A constant operand as `packed` keeps it: with this shape and format, written by `fill` if given.
std::shared_ptr<const dnnl::memory> packed_as(const Layout& constant, const Dims& shape,
                                              dnnl::memory::format_tag format,
                                              const std::function<void(void*)>& fill = {});

// Strict float32, and scratch memory from the arena: oneDNN's own ties a primitive to a thread.
dnnl::primitive_attr attributes();
// The same, followed by the step's epilogue: activation(result + residual) * gain + shift.
dnnl::primitive_attr attributes_with_epilogue(const KernelSpec& spec);

// Leaves oneDNN's own cache no more primitives than kernels are holding anyway.
void trim_cache();

class Primitive : public Kernel {
 public:
  ~Primitive() override;
  void run(void* const* operands, std::byte* scratch) override;
  size_t scratch_bytes() const override { return scratch_bytes_; }
  size_t retained_bytes() const override;
  std::string implementation() const override { return implementation_; }

 protected:
  // Call `use` first, then `read` or `write` for each of the primitive's arguments.
  void use(const dnnl::primitive_desc_base& description);
  void read(int argument, size_t slot, const Desc& actual);
  void write(int argument, size_t slot, const Desc& actual);
  // A constant in another layout is packed now, once, instead of on every call.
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
  // Where a memory object points: a slot among the operands, or an offset in the scratch.
  using Binding = std::pair<dnnl::memory, size_t>;

  Call make_call(const dnnl::primitive_desc_base& description);
  Call make_reorder(const dnnl::memory& from, const dnnl::memory& to);
  dnnl::memory in_scratch(const Desc& desc);
  // The operand's memory and the primitive's, which are the same object if their layouts are.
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

#include "core/instance.h"

#include <chrono>

#include "core/denormals.h"
#include "core/placement.h"

namespace bridge {

Instance::Instance(const Plan& plan, DimValues dims) : plan_(plan), dims_(std::move(dims)) {
  for (const Constant& bytes : plan.constants) {
    constants.push_back(const_cast<char*>(bytes.data()));
  }
  std::vector<Lifetime> lifetimes;
  for (const Buffer& buffer : plan.buffers) {
    const size_t bytes = buffer.home == Buffer::Home::kArena ? dims_[buffer.bytes] : 0;
    lifetimes.push_back({bytes, buffer.first_step, buffer.last_step});
  }
  for (const Step& step : plan.steps) {
    std::unique_ptr<Kernel> kernel;
    try {
      kernel = make_kernel(plan, step, dims_);
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const std::exception& error) {
      throw KernelUnavailable(steps_.size(), error.what());
    }
    retained_bytes_ += kernel->retained_bytes();
    lifetimes.push_back({kernel->scratch_bytes(), steps_.size(), steps_.size()});
    const auto flushes = KernelSpec(plan, step, dims_).setting_or<std::string>("flush", "nothing");
    steps_.push_back(
        {std::move(kernel), 0, std::vector<void*>(step.operands.size()), Flushing::mode(flushes)});
  }

  Placement placement = place(lifetimes);
  for (size_t i = 0; i < steps_.size(); ++i) {
    steps_[i].scratch_offset = placement.offsets[plan.buffers.size() + i];
  }
  buffer_offsets_ = std::move(placement.offsets);
  arena_bytes_ = placement.total_bytes;
}

std::vector<KernelName> Instance::kernels() const {
  std::vector<KernelName> names;
  for (size_t i = 0; i < steps_.size(); ++i) {
    const Kernel& kernel = *steps_[i].kernel;
    const std::string own = kernel.name();
    names.emplace_back(own.empty() ? plan_.steps[i].kernel : own, kernel.implementation());
  }
  return names;
}

std::byte* Instance::locate(size_t id, const std::vector<void*>& inputs,
                            const std::vector<void*>& outputs, std::byte* arena) const {
  const Buffer& buffer = plan_.buffers[id];
  // A loop may read ahead of a test that turns out false, so even an empty tensor has an address.
  if (dims_[buffer.bytes] == 0) return arena;
  switch (buffer.home) {
    case Buffer::Home::kInput:
      return static_cast<std::byte*>(inputs[buffer.index]);
    case Buffer::Home::kOutput:
      return static_cast<std::byte*>(outputs[buffer.index]);
    case Buffer::Home::kConstant:
      return static_cast<std::byte*>(constants[buffer.index]);
    case Buffer::Home::kArena:
      return arena + buffer_offsets_[id];
  }
  throw std::logic_error("unknown buffer home");
}

void Instance::run(const std::vector<void*>& inputs, const std::vector<void*>& outputs,
                   std::byte* arena, double* seconds) {
  for (size_t i = 0; i < steps_.size(); ++i) {
    void** pointer = steps_[i].pointers.data();
    for (const Operand& operand : plan_.steps[i].operands) {
      std::byte* base = locate(operand.buffer, inputs, outputs, arena);
      if (!base)
        throw std::invalid_argument("an input holds no data: was the startup program run?");
      *pointer++ = base + dims_[operand.offset] * size_of(operand.dtype);
    }
  }

  using Clock = std::chrono::steady_clock;
  for (BoundStep& step : steps_) {
    const auto start = seconds ? Clock::now() : Clock::time_point();
    const Flushing flushing(step.denormal_mode);
    step.kernel->run(step.pointers.data(), arena + step.scratch_offset);
    if (seconds) *seconds++ += std::chrono::duration<double>(Clock::now() - start).count();
  }
}

}  // namespace bridge

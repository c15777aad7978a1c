// A plan bound to one set of sizes: its kernels made and its buffers placed.
#pragma once

#include <memory>
#include <vector>

#include "core/kernel.h"

namespace bridge {

// A step's kernel could not be made for these sizes. Nothing has run.
struct KernelUnavailable : std::runtime_error {
  KernelUnavailable(size_t step, const std::string& why) : std::runtime_error(why), step(step) {}
  size_t step;
};

class Instance {
 public:
  Instance(const Plan& plan, DimValues dims);

  const Plan& plan() const { return plan_; }
  const DimValues& dims() const { return dims_; }
  size_t arena_bytes() const { return arena_bytes_; }
  // An estimate of what it takes to keep, without the arena.
  size_t retained_bytes() const { return retained_bytes_; }
  std::vector<KernelName> kernels() const;

  // Adds each step's duration to `seconds`, if given.
  void run(const std::vector<void*>& inputs, const std::vector<void*>& outputs, std::byte* arena,
           double* seconds = nullptr);

  // For a device with memory of its own: where the constants are, and what it keeps between runs.
  std::vector<void*> constants;
  std::shared_ptr<void> device_state;

 private:
  struct BoundStep {
    std::unique_ptr<Kernel> kernel;
    size_t scratch_offset;
    std::vector<void*> pointers;
    unsigned denormal_mode;
  };

  std::byte* locate(size_t buffer, const std::vector<void*>& inputs,
                    const std::vector<void*>& outputs, std::byte* arena) const;

  const Plan& plan_;
  DimValues dims_;
  std::vector<BoundStep> steps_;
  std::vector<size_t> buffer_offsets_;
  size_t arena_bytes_;
  size_t retained_bytes_ = 1 << 20;  // its tables, and whatever its device keeps
};

}  // namespace bridge

// An instance is a plan bound to one set of sizes, with its kernels made and its buffers placed.
#pragma once

#include <memory>
#include <vector>

#include "core/kernel.h"

namespace bridge {

// Reports that a step's kernel could not be made for these sizes. No step has run.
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
  // Returns an estimate of the memory that caching this instance takes, without the arena.
  size_t retained_bytes() const { return retained_bytes_; }
  std::vector<KernelName> kernels() const;

  // Runs every step, and adds each one's duration to `seconds` if that is given.
  void run(const std::vector<void*>& inputs, const std::vector<void*>& outputs, std::byte* arena,
           double* seconds = nullptr);

  // A device with its own memory sets these: the constants' addresses, and its state between runs.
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

// Lets the GPU decide whether a run goes on. The first check that fails writes the verdict, and
// each kernel of ours reads it before anything else. The libraries' kernels run regardless, but
// they follow no indices, and the schedule lets none of them write an input.
#pragma once

#include <optional>

#include "cudnn/context.h"
#include "cudnn/memory.h"

namespace bridge::gpu {

class Verdict {
 public:
  struct Failure {
    size_t step;
    int64_t culprit;
  };

  explicit Verdict(const Context& context);

  void* on_device() const { return on_device_.data(); }

  // These two are enqueued before a run's first check and after its last.
  void clear() const;
  void send(bool is_captured) const;

  // Waits for what was sent. It waits for the steps after that only if a check has failed.
  std::optional<Failure> receive() const;

 private:
  // This is `Verdict` in bridge/codegen/cuda/prelude.cuh.
  struct Words {
    int32_t failed_step;  // counted from 1, or else 0
    int64_t culprit;
  };

  const Context& context_;
  const Owned<cudaEvent_t, cudaEventDestroy> arrival_;
  DeviceMemory on_device_;
  PinnedMemory on_host_;
};

}  // namespace bridge::gpu

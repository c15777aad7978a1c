// Lets the GPU decide whether a run goes on. The first check that fails writes the verdict, and
// each kernel of ours reads it before anything else. The libraries' kernels run regardless, but
// they follow no indices, and the schedule lets none of them write an input.
//
// That check also writes its finding to pinned memory, so a run that passes sends the host nothing.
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

  // Returns the device's copy, clear of any earlier failure. No check may be in flight.
  void* open() const;
  // Marks the place in the stream that follows a run's last check.
  void close(bool is_captured) const;
  // Waits for that place, and not for the steps after it.
  std::optional<Failure> await() const;

 private:
  // This is `Verdict` in bridge/codegen/cuda/prelude.cuh.
  struct Words {
    int64_t failed_step;  // counted from 1, or else 0
    int64_t culprit;
    Words* on_host;
  };

  Words& on_host() const { return *reinterpret_cast<Words*>(pinned_.data()); }
  void clear() const;

  const Context& context_;
  const Owned<cudaEvent_t, cudaEventDestroy> closed_;
  DeviceMemory on_device_;
  PinnedMemory pinned_;
};

}  // namespace bridge::gpu

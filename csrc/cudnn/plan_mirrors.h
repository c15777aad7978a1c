// Holds what all instances of a plan keep on the GPU: its constants, which include a served model's
// weights, and the latest value of each scalar input.
#pragma once

#include <array>
#include <map>

#include "core/plan.h"
#include "cudnn/residence.h"

namespace bridge::gpu {

class PlanMirrors {
 public:
  static constexpr size_t kScalarBytes = 8;

  PlanMirrors(const Plan& plan, GpuResidence& residence);

  Destination constant(size_t index) const;
  // Returns a copy of a scalar input, which is uploaded again only once its value changes. Paddle
  // makes a new tensor at each step for a learning rate, or for the loss's own gradient.
  Destination scalar(size_t index, const void* value, size_t bytes);

 private:
  struct Scalar {
    std::array<std::byte, kScalarBytes> value{};
    size_t bytes = 0;
    std::shared_ptr<Mirror> mirror;
  };

  const Plan& plan_;
  GpuResidence& residence_;
  std::vector<std::shared_ptr<Mirror>> constants_;
  std::map<size_t, Scalar> scalars_;
};

}  // namespace bridge::gpu

#include "cudnn/plan_mirrors.h"

#include <cstring>

namespace bridge::gpu {

PlanMirrors::PlanMirrors(const Plan& plan, GpuResidence& residence)
    : plan_(plan), residence_(residence) {
  for (const Constant& each : plan.constants) {
    constants_.push_back(residence.mirror(const_cast<char*>(each.data()), each.size(), nullptr));
  }
}

Destination PlanMirrors::constant(size_t index) const {
  return {const_cast<char*>(plan_.constants[index].data()), constants_[index].get()};
}

Destination PlanMirrors::scalar(size_t index, const void* value, size_t bytes) {
  Scalar& kept = scalars_[index];
  if (kept.bytes != bytes) {
    kept.mirror = residence_.mirror(kept.value.data(), bytes, nullptr);
    kept.bytes = bytes;
  }
  if (std::memcmp(kept.value.data(), value, bytes) != 0) {
    kept.mirror->invalidate();
    std::memcpy(kept.value.data(), value, bytes);
  }
  return {kept.value.data(), kept.mirror.get()};
}

}  // namespace bridge::gpu

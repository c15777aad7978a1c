#include "cudnn/verdict.h"

namespace bridge::gpu {

Verdict::Verdict(const Context& context)
    : context_(context),
      arrival_(make<Owned<cudaEvent_t, cudaEventDestroy>>(
          "making an event", cudaEventCreateWithFlags, cudaEventDisableTiming)) {
  on_device_.reserve(sizeof(Words));
  on_host_.reserve(sizeof(Words));
}

void Verdict::clear() const {
  check(cudaMemsetAsync(on_device(), 0, sizeof(Words), context_.stream.get()), "starting a run");
}

// The host can wait for an event in a CUDA graph only if it was captured as an external one.
void Verdict::send(bool is_captured) const {
  context_.copy(on_host_.data(), on_device(), sizeof(Words::failed_step), cudaMemcpyDeviceToHost);
  const unsigned flags = is_captured ? cudaEventRecordExternal : cudaEventRecordDefault;
  check(cudaEventRecordWithFlags(arrival_.get(), context_.stream.get(), flags),
        "ending the checks");
}

std::optional<Verdict::Failure> Verdict::receive() const {
  check(cudaEventSynchronize(arrival_.get()), "running a program");
  const auto* const words = reinterpret_cast<const Words*>(on_host_.data());
  if (!words->failed_step) return std::nullopt;
  context_.copy(on_host_.data(), on_device(), sizeof(Words), cudaMemcpyDeviceToHost);
  context_.synchronize();
  return Failure{static_cast<size_t>(words->failed_step - 1), words->culprit};
}

}  // namespace bridge::gpu

#include "cudnn/verdict.h"

namespace bridge::gpu {

Verdict::Verdict(const Context& context)
    : context_(context),
      closed_(make<Owned<cudaEvent_t, cudaEventDestroy>>(
          "making an event", cudaEventCreateWithFlags, cudaEventDisableTiming)) {
  on_device_.reserve(sizeof(Words));
  pinned_.reserve(sizeof(Words));
  clear();
}

// With unified addressing, a kernel reaches pinned memory at the host's own address.
void Verdict::clear() const {
  on_host() = {0, 0, &on_host()};
  context_.copy(on_device_.data(), &on_host(), sizeof(Words), cudaMemcpyHostToDevice);
  context_.synchronize();
}

void* Verdict::open() const {
  if (on_host().failed_step) clear();
  return on_device_.data();
}

// The host can wait for an event in a CUDA graph only if it was captured as an external one.
void Verdict::close(bool is_captured) const {
  const unsigned flags = is_captured ? cudaEventRecordExternal : cudaEventRecordDefault;
  check(cudaEventRecordWithFlags(closed_.get(), context_.stream.get(), flags), "ending the checks");
}

std::optional<Verdict::Failure> Verdict::await() const {
  check(cudaEventSynchronize(closed_.get()), "running a program");
  const Words found = on_host();
  if (!found.failed_step) return std::nullopt;
  return Failure{static_cast<size_t>(found.failed_step - 1), found.culprit};
}

}  // namespace bridge::gpu

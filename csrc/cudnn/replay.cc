#include "cudnn/replay.h"

namespace bridge::gpu {
namespace {

constexpr size_t kReplaysToPayOff = 16;

// Returns null if that fails, as not every library call can be captured. An error with another
// cause recurs when the steps are launched directly.
Replayer::Recording capture(cudaStream_t stream, const std::function<void()>& enqueue) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "recording a program");
  bool is_complete = true;
  try {
    enqueue();
  } catch (const std::exception&) {
    is_complete = false;
  }
  cudaGraph_t captured = nullptr;
  is_complete &= cudaStreamEndCapture(stream, &captured) == cudaSuccess;
  const Owned<cudaGraph_t, cudaGraphDestroy> graph(captured);
  cudaGraphExec_t replayable = nullptr;
  if (is_complete && cudaGraphInstantiate(&replayable, captured, 0) == cudaSuccess) {
    return Replayer::Recording(replayable);
  }
  static_cast<void>(cudaGetLastError());
  return nullptr;
}

}  // namespace

cudaGraphExec_t Replayer::recording_for(std::vector<void*> addresses, cudaStream_t stream,
                                        const std::function<void()>& enqueue) {
  repeats_ = addresses == latest_ ? repeats_ + 1 : 0;
  latest_ = std::move(addresses);
  if (!recording_ || recorded_ != latest_) {
    if (!is_recordable_ || repeats_ < patience_) return nullptr;
    if (recording_) patience_ = replays_ < kReplaysToPayOff ? 2 * patience_ : 1;
    recording_ = capture(stream, enqueue);
    is_recordable_ = bool(recording_);
    recorded_ = latest_;
    replays_ = 0;
  }
  ++replays_;
  return recording_.get();
}

}  // namespace bridge::gpu

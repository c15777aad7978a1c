// Captures a run's launches as one CUDA graph, which starts far faster than they do one by one.
#pragma once

#include <functional>
#include <vector>

#include "cudnn/status.h"

namespace bridge::gpu {

class Replayer {
 public:
  using Recording = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

  // Returns a recording of what `enqueue` puts on the stream, which has these addresses built in.
  // Returns null if the steps are to be launched one by one. The first run always is, which lets
  // libraries load their code.
  cudaGraphExec_t recording_for(std::vector<void*> addresses, cudaStream_t stream,
                                const std::function<void()>& enqueue);

 private:
  Recording recording_;
  std::vector<void*> recorded_, latest_;  // addresses
  size_t replays_ = 0;                    // of the recording
  size_t repeats_ = 0;                    // of the latest addresses
  size_t patience_ = 1;                   // the repeats that make them worth recording
  bool is_recordable_ = true;
};

}  // namespace bridge::gpu

// Owns a GPU's one stream, and copies between the GPU and the host's ordinary memory.
#pragma once

#include <unistd.h>

#include <mutex>
#include <vector>

#include "cudnn/context.h"
#include "cudnn/current_gpu.h"
#include "cudnn/memory.h"
#include "cudnn/verdict.h"

namespace bridge::gpu {

class Stream {
 public:
  // Makes a context and handles on the GPU, which must be the current one.
  explicit Stream(int ordinal);

  // A turn gives its thread the stream and selects the GPU. All else here needs one. Any reader of
  // a tensor may wait for it, so whoever has it must not wait for Python or the recorder.
  class Turn {
   public:
    explicit Turn(Stream& stream);

   private:
    const std::lock_guard<std::recursive_mutex> lock_;
    const CurrentGpu current_;
  };

  // Throws, with advice, in a process that was forked after CUDA had started.
  Stream& require_own_process();
  bool is_inherited() const { return getpid() != process_; }

  // The host's bytes are free to change once this returns.
  void upload(void* to, const void* from, size_t bytes);
  // The bytes arrive no later than the next `finish`.
  void download(void* to, const void* from, size_t bytes);
  // Waits for all work.
  void finish();
  // Does the same after an error, but drops the downloads and any further error.
  void abandon() noexcept;

  Context context;
  const Verdict verdict{context};

 private:
  struct Arrival {
    void* to;
    const void* staged;
    size_t bytes;
  };

  std::byte* stage(size_t bytes);

  const int ordinal_;
  const pid_t process_ = getpid();
  std::recursive_mutex mutex_;
  PinnedMemory staging_;
  size_t staged_bytes_ = 0;  // which copies in flight may be using
  std::vector<Arrival> arrivals_;
};

}  // namespace bridge::gpu

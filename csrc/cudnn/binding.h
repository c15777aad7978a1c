// Runs an instance on the GPU, and holds what it keeps between runs.
#pragma once

#include "core/device.h"
#include "cudnn/plan_mirrors.h"
#include "cudnn/replay.h"

namespace bridge::gpu {

// A kernel normally uses a tensor where its mirror lies. The others are *relayed*: copied to or
// from a fixed place before the arena. Those are tensors that have no mirror, or are not aligned,
// or keep moving, like a batch or a loss, and so would keep the run from being replayed.
class Binding {
 public:
  Binding(Instance& instance, GpuResidence& residence, std::shared_ptr<PlanMirrors> shared);

  // Runs the instance, and says whether that was a replay. It needs the stream's turn, with no work
  // in flight, and may leave some. With `is_apart` each buffer has an allocation of its own.
  bool run(const std::vector<void*>& inputs, const std::vector<void*>& outputs,
           const Mirrors& mirrors, double* seconds, bool is_apart);

 private:
  // A slot is one of the plan's inputs, outputs or constants.
  struct Slot {
    Buffer::Home home;
    size_t index, bytes;
    bool is_read, is_written;
    uint32_t moves = 0;  // has a bit for each of the latest runs in which `own` has changed

    // These are for the current run.
    void* host = nullptr;  // or null, for an input that holds no data
    GpuMirror* mirror = nullptr;
    std::byte* own = nullptr;   // in the mirror
    std::byte* used = nullptr;  // by the kernels
  };

  void find_tensors(const std::vector<void*>& inputs, const std::vector<void*>& outputs,
                    const Mirrors& mirrors);
  Destination source_of(const Slot& slot, void* input, Mirror* mirror);
  std::byte* place_in_arena();
  std::vector<std::byte*> place_apart();
  std::vector<void*> addresses_of(Buffer::Home home, size_t count) const;
  void relay_in();
  void relay_out();
  void enqueue(bool is_captured, double* seconds);
  std::optional<Verdict::Failure> launch(cudaGraphExec_t recording, double* seconds);

  Instance& instance_;
  GpuResidence& residence_;
  Stream& stream_;
  const std::shared_ptr<PlanMirrors> shared_;
  std::vector<Slot> slots_;
  size_t checked_steps_ = 0;   // those up to the last check
  size_t launched_steps_ = 0;  // of the current run
  Replayer replayer_;
  std::vector<DeviceMemory> apart_;
};

}  // namespace bridge::gpu

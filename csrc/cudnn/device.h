// Runs plans on one GPU. Runs take turns on its stream and arena.
#pragma once

#include <list>
#include <mutex>

#include "core/device.h"
#include "cudnn/binding.h"

namespace bridge::gpu {

class GpuDevice : public Device {
 public:
  // Starts CUDA. Throws, with advice, if there is no driver or no such GPU.
  explicit GpuDevice(int ordinal);

  // This and `discard` first wait for the latest run, so no instance dies while its work is in
  // flight. The instance cache never evicts a plan's latest one.
  void enter(const std::function<void()>& work) override;
  void discard(const std::function<void()>& destroy) noexcept override;
  // Inputs are overwritten only if every check passes. It may return before the GPU is done.
  void run(Instance& instance, const std::vector<void*>& inputs, const std::vector<void*>& outputs,
           const Mirrors& mirrors, double* seconds) override;
  Residence* residence() override { return &residence_; }
  bool make_room() override;

  // Gives each buffer an allocation of its exact size, so that compute-sanitizer sees an overrun.
  bool separates_buffers = false;

  int architecture() const { return architecture_; }
  int64_t replays() const { return replays_; }
  void load(const std::string& cubin, const std::map<std::string, std::string>& sources_by_name);

  // Gives an input a mirror until `release`, for a caller that has no barrier. Nothing else may
  // touch the tensor meanwhile.
  void keep(void* tensor, size_t bytes);
  void release(void* tensor, size_t bytes);

 private:
  struct Library {
    std::string cubin;  // CUDA loads lazily
    Owned<cudaLibrary_t, cudaLibraryUnload> handle;
  };

  Binding& binding_of(Instance& instance);
  std::shared_ptr<PlanMirrors> mirrors_of(const Plan& plan);

  const int ordinal_;
  GpuResidence& residence_;  // which is never freed, as tensors may outlive the device
  Stream& stream_ = residence_.stream;
  int architecture_;
  std::mutex mutex_;  // is held by the thread that has entered, which may wait for Python
  std::list<Library> libraries_;
  std::unordered_map<const Plan*, std::weak_ptr<PlanMirrors>> plan_mirrors_;
  std::unordered_map<const void*, std::shared_ptr<Mirror>> kept_;
  int64_t replays_ = 0;
};

}  // namespace bridge::gpu

// Defines the stream and library handles that a GPU's kernels share, and the kernels' base class.
#pragma once

#include <unordered_map>

#include "core/kernel.h"
#include "cudnn/status.h"

namespace bridge::gpu {

struct Context {
  // Makes its handles on the calling thread's current GPU.
  Context();

  // Returns the context whose device the calling thread has entered.
  static Context*& current();

  void copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) const;
  void synchronize() const;

  Owned<cudaStream_t, cudaStreamDestroy> stream;
  Owned<cudnnHandle_t, cudnnDestroy> cudnn;
  Owned<cublasLtHandle_t, cublasLtDestroy> cublas;
  std::unordered_map<std::string, cudaKernel_t> functions;  // generated code, by its source

  // These describe the launch under way.
  void* verdict = nullptr;  // on the device, or null if the plan has no checks. See `verdict.h`
  size_t step = 0;
  bool timed = false;
};

// An instance is a kernel that only enqueues work on the stream, so a CUDA graph can capture it.
class GpuKernel : public Kernel {
 public:
  void run(void* const* operands, std::byte* scratch) final {
    launch(operands, scratch);
    if (context_.timed) context_.synchronize();
  }

 protected:
  virtual void launch(void* const* operands, std::byte* scratch) = 0;
  cudaStream_t stream() const { return context_.stream.get(); }

  Context& context_ = *Context::current();
};

}  // namespace bridge::gpu

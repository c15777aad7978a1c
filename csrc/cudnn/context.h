// Defines the stream and library handles that a GPU's kernels share, and the kernels' base class.
#pragma once

#include <functional>
#include <unordered_map>

#include "core/kernel.h"
#include "cudnn/status.h"

namespace bridge::gpu {

// Inspects what a run left in host memory, and throws if the run must have no effect.
using Verdict = std::function<void()>;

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

  std::vector<Verdict> verdicts;  // of the steps launched so far in this run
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

#include "cudnn/context.h"

namespace bridge::gpu {

Context::Context()
    : stream(make<decltype(stream)>("making a stream", cudaStreamCreateWithFlags,
                                    cudaStreamNonBlocking)),
      cudnn(make<decltype(cudnn)>("starting", cudnnCreate)),
      cublas(make<decltype(cublas)>("starting", cublasLtCreate)) {
  check(cudnnSetStream(cudnn.get(), stream.get()), "taking the stream");
}

Context*& Context::current() {
  thread_local Context* context = nullptr;
  return context;
}

void Context::copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) const {
  if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, kind, stream.get()), "copying a tensor");
}

void Context::synchronize() const {
  check(cudaStreamSynchronize(stream.get()), "running a program");
}

}  // namespace bridge::gpu

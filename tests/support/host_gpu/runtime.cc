// Stands in for the CUDA runtime, with host memory, so that the real device code can be tested.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "stream.h"

using Work = std::vector<std::function<void()>>;

extern "C" {
size_t largest_allocation = SIZE_MAX;
size_t bytes_uploaded = 0;
size_t gpus = 1;
bool executing = true;  // off, work is only checked and queued
bool capture_fails = false;
}

namespace {

constexpr size_t kGuard = 256;
constexpr unsigned char kPoison = 0xff;  // NaN, as a float

Work pending, *capture = nullptr;
std::map<void*, size_t> allocations;

struct Entry {
  int arity;
  void (*run)(const unsigned long long*, unsigned blocks, unsigned size);
};

bool guards_are_intact() {
  for (const auto& [pointer, bytes] : allocations) {
    const auto* data = static_cast<unsigned char*>(pointer);
    for (size_t i = 0; i < kGuard; ++i) {
      if (data[bytes + i] != kPoison || *(data - 1 - i) != kPoison) return false;
    }
  }
  return true;
}

}  // namespace

void enqueue(std::function<void()> work) {
  if (executing) (capture ? *capture : pending).push_back(work);
}

cudaError_t cudaGetDeviceCount(int* count) {
  return (*count = gpus) ? cudaSuccess : cudaErrorNoDevice;
}
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  return *value = name == cudaDevAttrComputeCapabilityMajor ? 9 : 0, cudaSuccess;
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  char* block = static_cast<char*>(aligned_alloc(kGuard, (bytes / kGuard + 3) * kGuard));
  memset(block, kPoison, executing ? bytes + kGuard : kGuard);
  if (!executing) memset(block + kGuard, 0, std::min(bytes, kGuard));  // so that checks pass
  memset(block + kGuard + bytes, kPoison, kGuard);
  allocations[*pointer = block + kGuard] = bytes;
  return cudaSuccess;
}
cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return bytes > largest_allocation ? cudaErrorMemoryAllocation : cudaMallocHost(pointer, bytes);
}
cudaError_t cudaFree(void* pointer) {
  cudaStreamSynchronize(nullptr);
  allocations.erase(pointer);
  free(static_cast<char*>(pointer) - kGuard);
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return *stream = reinterpret_cast<cudaStream_t>(&pending), cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) {
  if (capture) return cudaErrorStreamCaptureUnsupported;
  for (const auto& work : pending) work();
  pending.clear();
  return guards_are_intact() ? cudaSuccess : cudaErrorIllegalAddress;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  if (kind == cudaMemcpyHostToDevice) bytes_uploaded += bytes;
  return enqueue([=] { memcpy(to, from, bytes); }), cudaSuccess;
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  return enqueue([=] { memset(to, value, bytes); }), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  return capture = new Work, cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  *graph = reinterpret_cast<cudaGraph_t>(capture);
  capture = nullptr;
  return capture_fails ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* copy, cudaGraph_t graph, unsigned long long) {
  *copy = reinterpret_cast<cudaGraphExec_t>(new Work(*reinterpret_cast<Work*>(graph)));
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  for (const auto& work : *reinterpret_cast<Work*>(graph)) enqueue(work);
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return delete reinterpret_cast<Work*>(graph), cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return delete reinterpret_cast<Work*>(graph), cudaSuccess;
}

// The "cubin" is the path of a library that was built with threads.h.
cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* path, cudaJitOption*, void**,
                                unsigned, cudaLibraryOption*, void**, unsigned) {
  *library = static_cast<cudaLibrary_t>(dlopen(static_cast<const char*>(path), RTLD_NOW));
  return *library ? cudaSuccess : cudaErrorInvalidKernelImage;
}
cudaError_t cudaLibraryUnload(cudaLibrary_t) { return cudaSuccess; }
cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  *kernel = static_cast<cudaKernel_t>(dlsym(library, (std::string("entry_") + name).c_str()));
  return *kernel ? cudaSuccess : cudaErrorSymbolNotFound;
}
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t) {
  if (grid.x == 0 || block.x % 32 != 0 || block.x > 1024) return cudaErrorInvalidConfiguration;
  const Entry entry = *static_cast<const Entry*>(kernel);
  std::vector<unsigned long long> words(entry.arity);
  for (int i = 0; i < entry.arity; ++i) memcpy(&words[i], arguments[i], sizeof words[i]);
  return enqueue([=] { entry.run(words.data(), grid.x, block.x); }), cudaSuccess;
}

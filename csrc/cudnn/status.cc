#include "cudnn/status.h"

namespace bridge::gpu {
namespace {

[[noreturn]] void fail(const char* library, const char* doing, const std::string& why,
                       bool out_of_memory) {
  if (out_of_memory) throw OutOfMemory(std::string("ran out of memory while ") + doing);
  throw std::runtime_error(std::string(library) + " failed while " + doing + ": " + why);
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // or another user of the runtime would find it later
  fail("CUDA", doing, cudaGetErrorString(status), status == cudaErrorMemoryAllocation);
}

void check(cudnnStatus_t status, const char* doing) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[512] = "";
  cudnnGetLastErrorString(detail, sizeof detail);
  fail("cuDNN", doing, std::string(cudnnGetErrorString(status)) + " " + detail,
       status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED ||
           status == CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED);
}

void check(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail("cuBLASLt", doing, cublasLtGetStatusString(status), status == CUBLAS_STATUS_ALLOC_FAILED);
}

void check(nvrtcResult status, const char* doing) {
  if (status == NVRTC_SUCCESS) return;
  fail("NVRTC", doing, nvrtcGetErrorString(status), status == NVRTC_ERROR_OUT_OF_MEMORY);
}

}  // namespace bridge::gpu

// Turns the statuses of NVIDIA's libraries into exceptions, and their handles into owners.
#pragma once

#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>
#include <nvrtc.h>

#include <memory>
#include <new>
#include <stdexcept>
#include <string>

namespace bridge::gpu {

class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(const std::string& message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;
};

// Throws if the status is an error. `doing` completes the message "... failed while".
void check(cudaError_t status, const char* doing);
void check(cudnnStatus_t status, const char* doing);
void check(cublasStatus_t status, const char* doing);
void check(nvrtcResult status, const char* doing);

// Destroys a handle and ignores the status: nothing can be done about a failure, which is
// normal at exit.
template <auto destroy>
struct Destroy {
  template <typename Handle>
  void operator()(Handle handle) const {
    static_cast<void>(destroy(handle));
  }
};

template <typename Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<destroy>>;

// Returns an owner of the handle that `create(&handle, arguments...)` makes.
template <typename Owner, typename Create, typename... Arguments>
Owner make(const char* doing, Create create, Arguments... arguments) {
  typename Owner::pointer handle = nullptr;
  check(create(&handle, arguments...), doing);
  return Owner(handle);
}

}  // namespace bridge::gpu

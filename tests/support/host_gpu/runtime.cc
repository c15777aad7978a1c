// Stands in for the CUDA runtime, so that the real device code can be tested.
//
// It is as strict as NVIDIA's manuals allow. Work runs only when the host waits for it, and freeing
// memory does not do that. Device memory is mapped only while work runs, and its addresses are
// never reused, so the process faults if the host touches it or work touches it once freed.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "stream.h"

extern "C" {
// Tests set these switches.
size_t gpus = 1;
size_t capacity = SIZE_MAX;  // of all device memory together
size_t largest_allocation = SIZE_MAX;
size_t failing_launch = 0;  // counts launches down, and fails the one that reaches zero
size_t launch_error = cudaErrorLaunchOutOfResources;
bool executing = true;  // off, work is only checked and queued
bool capture_fails = false;

// Tests read these counters.
size_t bytes_uploaded = 0, bytes_downloaded = 0;
size_t bytes_allocated = 0;  // of device memory, at present
size_t graph_launches = 0;
size_t waits = 0;     // of the host, for work that had not run
size_t contexts = 0;  // has a bit for each GPU on which one has been made
}

namespace {

constexpr size_t kGuard = 256, kPage = 4096, kAddressSpace = size_t{1} << 41;
constexpr unsigned char kPoison = 0xff;  // NaN, as a float

struct Task {
  std::function<void()> run;
  size_t uploaded = 0, downloaded = 0;
  cudaEvent_t event = nullptr;  // which it records
};
using Work = std::vector<Task>;
using Allocations = std::map<char*, size_t>;

struct Entry {
  int arity;
  void (*run)(const unsigned long long*, unsigned blocks, unsigned size);
};

auto& runtime_mutex = *new std::recursive_mutex;
Work& pending = *new Work;
Allocations &on_device = *new Allocations, &pinned = *new Allocations;
bool is_running = false;
thread_local Work* capture = nullptr;
thread_local bool is_capture_valid = true;
thread_local int current_gpu = 0;

char* const device_start = static_cast<char*>(
    mmap(nullptr, kAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
char* device_end = device_start;

// Starts a call that needs a context, which the runtime makes if there is none.
auto enter_runtime() {
  std::unique_lock lock(runtime_mutex);
  contexts |= size_t{1} << current_gpu;
  return lock;
}

// Says whether this thread is capturing. The call that asks is not allowed then, and spoils that.
bool spoils_capture() { return capture && !(is_capture_valid = false); }

size_t with_guards(size_t bytes) { return (bytes + 2 * kGuard + kPage - 1) / kPage * kPage; }

bool is_device_address(const void* pointer) {
  return device_start <= pointer && pointer < device_start + kAddressSpace;
}

bool holds(const Allocations& allocations, const void* pointer, size_t bytes) {
  auto next = allocations.upper_bound(static_cast<char*>(const_cast<void*>(pointer)));
  if (next-- == allocations.begin()) return false;
  return static_cast<const char*>(pointer) + bytes <= next->first + next->second;
}

void protect_device_memory(int protection) {
  for (auto next = on_device.begin(); next != on_device.end();) {
    char *const start = next->first - kGuard, *end = start;
    for (; next != on_device.end() && next->first - kGuard == end; ++next) {
      end += with_guards(next->second);
    }
    mprotect(start, end - start, protection);
  }
}

void poison(char* data, size_t bytes) {
  memset(data - kGuard, kPoison, kGuard + (executing ? bytes : 0));
  memset(data + bytes, kPoison, kGuard);
}

bool guards_are_intact(const Allocations& allocations) {
  static const auto& intact = *new std::string(kGuard, kPoison);
  for (const auto& [data, bytes] : allocations) {
    if (memcmp(data - kGuard, intact.data(), kGuard)) return false;
    if (memcmp(data + bytes, intact.data(), kGuard)) return false;
  }
  return true;
}

void add_task(const Task& task) {
  const auto lock = enter_runtime();
  if (capture) return capture->push_back(task);
  bytes_uploaded += task.uploaded;
  bytes_downloaded += task.downloaded;
  pending.push_back(task);
}

// Runs the first `count` of the pending tasks.
cudaError_t wait_for(size_t count) {
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  // Work may call Python, whose garbage collector may then free a plan.
  if (count == 0 || is_running) return cudaSuccess;
  is_running = true, ++waits;
  const Work due(pending.begin(), pending.begin() + count);
  pending.erase(pending.begin(), pending.begin() + count);
  protect_device_memory(PROT_READ | PROT_WRITE);
  for (const Task& task : due) task.run();
  const bool is_intact = guards_are_intact(on_device) && guards_are_intact(pinned);
  protect_device_memory(PROT_NONE);
  is_running = false;
  return is_intact ? cudaSuccess : cudaErrorIllegalAddress;
}

int primary_context_state(int gpu, unsigned*, int* is_active) {
  return *is_active = contexts >> gpu & 1, 0;
}

}  // namespace

void enqueue(std::function<void()> work) {
  if (executing) add_task({work});
}

cudaError_t cudaGetDeviceCount(int* count) {
  return (*count = gpus) ? cudaSuccess : cudaErrorNoDevice;
}
cudaError_t cudaGetDevice(int* device) { return *device = current_gpu, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return current_gpu = device, enter_runtime(), cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  return *value = name == cudaDevAttrComputeCapabilityMajor ? 9 : 0, cudaSuccess;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  if (strcmp(name, "cuDevicePrimaryCtxGetState")) return cudaErrorNotSupported;
  return *function = reinterpret_cast<void*>(primary_context_state), cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  const auto lock = enter_runtime();
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  if (bytes > largest_allocation || bytes_allocated + bytes > capacity ||
      !is_device_address(device_end + with_guards(bytes))) {
    return cudaErrorMemoryAllocation;
  }
  char* const start = std::exchange(device_end, device_end + with_guards(bytes));
  mprotect(start, device_end - start, PROT_READ | PROT_WRITE);
  poison(start + kGuard, bytes);
  mprotect(start, device_end - start, PROT_NONE);
  bytes_allocated += on_device[start + kGuard] = bytes;
  return *pointer = start + kGuard, cudaSuccess;
}
cudaError_t cudaFree(void* pointer) {
  const auto lock = enter_runtime();
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  const auto freed = on_device.extract(static_cast<char*>(pointer));
  if (!freed) abort();  // the caller would ignore an error
  bytes_allocated -= freed.mapped();
  mprotect(freed.key() - kGuard, with_guards(freed.mapped()), PROT_NONE);
  madvise(freed.key() - kGuard, with_guards(freed.mapped()), MADV_DONTNEED);
  return cudaSuccess;
}
cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  const auto lock = enter_runtime();
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  char* const data = static_cast<char*>(aligned_alloc(kPage, with_guards(bytes))) + kGuard;
  poison(data, bytes);
  pinned[data] = bytes;
  return *pointer = data, cudaSuccess;
}
cudaError_t cudaFreeHost(void* pointer) {
  const auto lock = enter_runtime();
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  if (!pinned.erase(static_cast<char*>(pointer))) abort();
  return free(static_cast<char*>(pointer) - kGuard), cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return enter_runtime(), *stream = reinterpret_cast<cudaStream_t>(&pending), cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) {
  const auto lock = enter_runtime();
  return wait_for(pending.size());
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return enter_runtime(), *event = reinterpret_cast<cudaEvent_t>(new char), cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return delete reinterpret_cast<char*>(event), cudaSuccess;
}
// A captured event only orders the graph's own nodes, unless it is external.
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t, unsigned flags) {
  const bool is_external = flags == cudaEventRecordExternal;
  if (is_external && !capture) return cudaErrorIllegalState;
  if (is_external || !capture) add_task({[] {}, 0, 0, event});
  return cudaSuccess;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const auto lock = enter_runtime();
  size_t count = pending.size();
  while (count > 0 && pending[count - 1].event != event) --count;
  return wait_for(count);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  const auto lock = enter_runtime();
  const bool up = kind == cudaMemcpyHostToDevice, down = kind == cudaMemcpyDeviceToHost;
  const auto is_valid = [bytes](const void* side, bool is_host) {
    if (!is_host) return holds(on_device, side, bytes);
    return holds(pinned, side, bytes) || !(is_device_address(side) || capture);
  };
  if (!is_valid(from, up) || !is_valid(to, down)) return cudaErrorInvalidValue;
  const bool was_pinned = holds(pinned, up ? from : to, bytes), moves = executing;
  const auto copy = [=] {
    if (was_pinned && !holds(pinned, up ? from : to, bytes)) abort();  // it has been freed
    if (moves) memcpy(to, from, bytes);
  };
  return add_task({copy, up * bytes, down * bytes}), cudaSuccess;
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  const auto lock = enter_runtime();
  if (!holds(on_device, to, bytes)) return cudaErrorInvalidValue;
  return enqueue([=] { memset(to, value, bytes); }), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  if (capture) return cudaErrorIllegalState;
  return capture = new Work, is_capture_valid = !capture_fails, cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  Work* const captured = std::exchange(capture, nullptr);
  *graph = is_capture_valid ? reinterpret_cast<cudaGraph_t>(captured) : (delete captured, nullptr);
  return is_capture_valid ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* copy, cudaGraph_t graph, unsigned long long) {
  *copy = reinterpret_cast<cudaGraphExec_t>(new Work(*reinterpret_cast<Work*>(graph)));
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  ++graph_launches;
  for (const Task& task : *reinterpret_cast<Work*>(graph)) add_task(task);
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return delete reinterpret_cast<Work*>(graph), cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return enter_runtime(), delete reinterpret_cast<Work*>(graph), cudaSuccess;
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
  if (failing_launch && --failing_launch == 0) return static_cast<cudaError_t>(launch_error);
  const Entry entry = *static_cast<const Entry*>(kernel);
  std::vector<unsigned long long> words(entry.arity);
  for (int i = 0; i < entry.arity; ++i) memcpy(&words[i], arguments[i], sizeof words[i]);
  return enqueue([=] { entry.run(words.data(), grid.x, block.x); }), cudaSuccess;
}

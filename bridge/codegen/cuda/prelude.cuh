// Generated kernels call these functions. The file includes nothing, so NVRTC needs no headers.

using int8 = signed char;
using uint8 = unsigned char;
using uint16 = unsigned short;
using int32 = int;
using uint32 = unsigned;
using int64 = long long;
using uint64 = unsigned long long;
using bfloat16 = uint16;  // the half types are bit patterns, which kernels convert by arithmetic
using float16 = uint16;
using float32 = float;
using float64 = double;

constexpr int kWarp = 32;

// Says which of a run's checks has failed, if any. See csrc/cudnn/verdict.h.
struct Verdict {
  int64 failed_step, culprit;
  Verdict* on_host;

  __device__ void fail(int64 step, int64 value) {
    failed_step = on_host->failed_step = step;
    on_host->culprit = value;
  }
};

__device__ inline int64 thread_index() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline int64 thread_count() { return int64(gridDim.x) * blockDim.x; }
__device__ inline double infinity() { return __uint_as_float(0x7f800000); }

// Maximum and minimum both propagate NaN.
template <typename T>
__device__ T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <typename T>
__device__ T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

template <typename T>
__device__ T clamp(T x, T low, T high) {
  return minimum(maximum(x, low), high);
}

template <typename T>
__device__ T floor_divide(T a, T b) {
  if (b == 0) return 0;
  if (b < 0 && b == T(-1)) return T(0 - uint64(a));  // the lowest number wraps
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// Returns shared memory with an element for each thread. A kernel has one array for each type,
// however many its reductions are, and those of all types together are below the limit of 48 KiB.
template <int kThreads, typename T>
__device__ T* shared_parts() {
  __shared__ T parts[kThreads];
  return parts;
}

// Combines `x` over kLanes threads that lie kStride apart, always in the same order, and gives each
// of them the result. Every thread of the block must call it.
template <int kThreads, int kLanes, int kStride, typename T, typename Combine>
__device__ T across_lanes(T x, Combine combine) {
  constexpr int kSpan = kLanes * kStride;
#pragma unroll
  for (int distance = kStride; distance < kSpan && distance < kWarp; distance *= 2) {
    x = combine(x, T(__shfl_xor_sync(~0u, x, distance)));
  }
  if constexpr (kSpan > kWarp) {
    constexpr int kStep = kStride > kWarp ? kStride : kWarp;
    T* const parts = shared_parts<kThreads, T>();
    __syncthreads();  // an earlier call may still be reading
    parts[threadIdx.x] = x;
    __syncthreads();
    const T* own = parts + threadIdx.x / kSpan * kSpan + threadIdx.x % kStep;
    x = own[0];
    for (int i = kStep; i < kSpan; i += kStep) x = combine(x, own[i]);
  }
  return x;
}

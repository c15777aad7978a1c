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
__device__ T floor_divide(T a, T b) {
  if (b == 0) return 0;
  if (b < 0 && b == T(-1)) return T(0 - uint64(a));  // the lowest number wraps
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// Combines `x` over kLanes threads that lie kStride apart, always in the same order, and gives each
// of them the result. Every thread of the block must call it.
template <int kThreads, int kLanes, int kStride, typename T, typename Combine>
__device__ T across_lanes(T x, Combine combine) {
  constexpr int kWarp = 32, kSpan = kLanes * kStride;
#pragma unroll
  for (int distance = kStride; distance < kSpan && distance < kWarp; distance *= 2) {
    x = combine(x, T(__shfl_xor_sync(~0u, x, distance)));
  }
  if constexpr (kSpan > kWarp) {
    constexpr int kStep = kStride > kWarp ? kStride : kWarp;
    __shared__ T parts[kThreads];
    __syncthreads();  // an earlier call may still be reading
    parts[threadIdx.x] = x;
    __syncthreads();
    const T* own = parts + threadIdx.x / kSpan * kSpan + threadIdx.x % kStep;
    x = own[0];
    for (int i = kStep; i < kSpan; i += kStep) x = combine(x, own[i]);
  }
  return x;
}

// A block for each row runs a bitonic network over positions. Every comparator points the same way,
// so those that reach beyond the row can be left out.
template <bool kDescending, typename T>
__device__ void argsort(const T* x, int64* out, int64* order, int64 length, int64 count) {
  x += blockIdx.x * length;
  order += blockIdx.x * length;
  const auto less = [](T a, T b) { return a < b || (b != b && a == a); };
  const auto before = [&](int64 i, int64 j) {
    return less(x[i], x[j]) ? !kDescending : less(x[j], x[i]) ? kDescending : i < j;
  };
  for (int64 i = threadIdx.x; i < length; i += blockDim.x) order[i] = i;
  for (int64 half = 1; half < length; half *= 2) {
    for (int64 distance = half; distance > 0; distance /= 2) {
      __syncthreads();
      for (int64 i = threadIdx.x; i < length; i += blockDim.x) {
        const int64 j = i ^ (distance == half ? 2 * half - 1 : distance);
        if (j < i || j >= length) continue;
        const int64 first = order[i], second = order[j];
        if (before(second, first)) order[i] = second, order[j] = first;
      }
    }
  }
  __syncthreads();
  for (int64 i = threadIdx.x; i < count; i += blockDim.x) out[blockIdx.x * count + i] = order[i];
}

// A thread owns one column of every `owners`-th row, so the order of additions never varies.
template <bool kAccumulate, typename T>
__device__ void scatter_rows(const T* base, const int64* rows, const T* updates, T* out,
                             int64 height, int64 width, int64 count, int64 owners) {
  const int64 thread = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  const int64 owner = thread / width, column = thread % width;
  if (owner >= owners) return;
  for (int64 row = owner; row < height; row += owners) {
    out[row * width + column] = base ? base[row * width + column] : T(0);
  }
  for (int64 i = 0; i < count; ++i) {
    const int64 row = rows[i];
    if (row < 0 || row >= height || row % owners != owner) continue;
    T& element = out[row * width + column];
    element = kAccumulate ? T(element + updates[i * width + column]) : updates[i * width + column];
  }
}

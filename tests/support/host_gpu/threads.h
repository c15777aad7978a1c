// Lets g++ compile generated CUDA source. A block's threads are coroutines that take turns, each up
// to its next barrier. Blocks and threads go backwards, which no kernel may depend on.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

static struct {
  unsigned x;
} threadIdx, blockIdx, blockDim;

namespace host {

constexpr unsigned kMaxThreads = 1024, kStackBytes = 1 << 16;
using Word = unsigned long long;

static ucontext_t scheduler, threads[kMaxThreads];
static unsigned waiting;
static void (*body)(const Word*);
static const Word* arguments;

inline void run_block() {
  static char* const stacks = static_cast<char*>(malloc(size_t{kMaxThreads} * kStackBytes));
  for (unsigned i = 0; i < blockDim.x; ++i) {
    getcontext(&threads[i]);
    threads[i].uc_stack = {stacks + size_t{i} * kStackBytes, 0, kStackBytes};
    threads[i].uc_link = &scheduler;
    makecontext(&threads[i], [] { body(arguments); }, 0);
  }
  do {
    waiting = 0;
    for (threadIdx.x = blockDim.x; threadIdx.x-- > 0;)
      swapcontext(&scheduler, &threads[threadIdx.x]);
  } while (waiting == blockDim.x);
  if (waiting > 0) fputs("only some threads reached a barrier\n", stderr), abort();
}

inline void run_grid(void (*kernel)(const Word*), const Word* words, unsigned blocks, unsigned size,
                     bool has_barriers) {
  body = kernel, arguments = words, blockDim.x = size;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
    if (has_barriers) {
      run_block();
    } else {
      for (threadIdx.x = size; threadIdx.x-- > 0;) kernel(words);
    }
  }
}

// Becomes whichever pointer or integer the kernel takes.
struct Argument {
  Word word;
  operator long long() const { return word; }
  template <typename T>
  operator T*() const {
    return reinterpret_cast<T*>(word);
  }
};

// What runtime.cc finds under a kernel's name.
struct Entry {
  int arity;
  void (*run)(const Word*, unsigned blocks, unsigned size);
};

}  // namespace host

inline void __syncthreads() {
  ++host::waiting;
  swapcontext(&host::threads[threadIdx.x], &host::scheduler);
}

template <typename T>
T __shfl_xor_sync(unsigned, T x, int distance) {
  static T offered[2][host::kMaxThreads];
  static bool turn[host::kMaxThreads];  // in alternate halves, so that one barrier is enough
  if (distance >= 32) fputs("a shuffle reached beyond its warp\n", stderr), abort();
  T* const half = offered[turn[threadIdx.x] ^= true];
  half[threadIdx.x] = x;
  __syncthreads();
  return half[threadIdx.x ^ distance];
}

inline float __uint_as_float(unsigned bits) {
  float number;
  memcpy(&number, &bits, sizeof number);
  return number;
}

inline unsigned __float_as_uint(float number) { return __builtin_bit_cast(unsigned, number); }

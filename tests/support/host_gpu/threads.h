// Lets g++ compile generated CUDA source. A block's threads are coroutines that take turns, each up
// to its next barrier. Blocks and threads go backwards, which no kernel may depend on.
//
// It includes nothing, as the standard headers would take longer to compile than most kernels.
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

#define MATH(name, parameters, arguments)                                          \
  inline float name##f parameters(float) { return __builtin_##name##f arguments; } \
  inline float name parameters(float) { return __builtin_##name##f arguments; }    \
  inline double name parameters(double) { return __builtin_##name arguments; }
#define OF_ONE(T) (T x)
#define OF_TWO(T) (T x, T y)
#define UNARY(name) MATH(name, OF_ONE, (x))
#define BINARY(name) MATH(name, OF_TWO, (x, y))

namespace math {  // in which they do not take the place of the C library's
UNARY(fabs)
UNARY(sqrt) UNARY(exp) UNARY(log) UNARY(tanh) UNARY(erf) UNARY(sin) UNARY(cos) UNARY(floor)
    UNARY(ceil) UNARY(rint) UNARY(atan) BINARY(copysign) BINARY(fmod) BINARY(pow)
}
using namespace math;

static struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

// Leaves the stack pointer in `*from`, and goes on from the one in `to`. Unlike `swapcontext`, it
// makes no system call.
extern "C" __attribute__((visibility("hidden"))) void switch_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
switch_stacks:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
  .popsection
)");

namespace host {

constexpr unsigned kMaxThreads = 1024, kStackWords = 1 << 13, kSavedRegisters = 6;
using Word = unsigned long long;

static void *scheduler, *threads[kMaxThreads];
static unsigned waiting;
static bool has_barriers;
static void (*body)(const Word*);
static const Word* arguments;

static void fail(const char* why) {
  __builtin_puts(why);
  __builtin_abort();
}

static void run_thread() {
  body(arguments);
  switch_stacks(&threads[threadIdx.x], scheduler);
}

static void start_thread() {
  alignas(16) static void* stacks[kMaxThreads][kStackWords];
  void** const return_address = stacks[threadIdx.x] + kStackWords - 2;
  *return_address = reinterpret_cast<void*>(run_thread);
  switch_stacks(&scheduler, return_address - kSavedRegisters);
}

// If the first thread meets no barrier, none may, and the others need no stack of their own.
static void run_block() {
  waiting = 0, has_barriers = true, threadIdx.x = blockDim.x - 1;
  start_thread();
  has_barriers = waiting > 0;
  while (threadIdx.x-- > 0) has_barriers ? start_thread() : body(arguments);
  while (waiting == blockDim.x) {
    waiting = 0;
    for (threadIdx.x = blockDim.x; threadIdx.x-- > 0;)
      switch_stacks(&scheduler, threads[threadIdx.x]);
  }
  if (waiting > 0) fail("only some threads reached a barrier");
}

static void run_grid(void (*kernel)(const Word*), const Word* words, unsigned blocks,
                     unsigned size) {
  body = kernel, arguments = words, gridDim.x = blocks, blockDim.x = size;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) run_block();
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

static void __syncthreads() {
  if (!host::has_barriers) host::fail("only some threads reached a barrier");
  ++host::waiting;
  switch_stacks(&host::threads[threadIdx.x], host::scheduler);
}

template <typename T>
static T __shfl_xor_sync(unsigned, T x, int distance) {
  static T offered[2][host::kMaxThreads];
  static bool turn[host::kMaxThreads];  // in alternate halves, so that one barrier is enough
  if (distance >= 32) host::fail("a shuffle reached beyond its warp");
  T* const half = offered[turn[threadIdx.x] ^= true];
  half[threadIdx.x] = x;
  __syncthreads();
  return half[threadIdx.x ^ distance];
}

inline float __fmaf_rn(float a, float b, float c) { return double(a) * b + c; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float number) { return __builtin_bit_cast(unsigned, number); }

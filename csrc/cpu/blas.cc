// Implements matrix products of the types that oneDNN lacks, with the MKL that Paddle ships and
// uses for them itself.
#include <dlfcn.h>

#include <algorithm>
#include <climits>
#include <cmath>

#include "cpu/parallel.h"
#include "cpu/stack.h"

namespace bridge {
namespace {

// Opens the MKL that lies beside oneDNN. The RPATH would miss a Paddle in another site-packages.
void* open_mkl() {
  char folder[PATH_MAX] = "";
  dlinfo(dlopen("libdnnl.so.3", RTLD_LAZY), RTLD_DI_ORIGIN, folder);
  return dlopen((std::string(folder) + "/libmklml_intel.so").c_str(), RTLD_LAZY);
}

// Looks up a function in MKL. The library is large, so it is loaded only when a plan needs it.
template <typename Function>
Function* from_mkl(const char* name) {
  static void* const library = open_mkl();
  void* const found = library ? dlsym(library, name) : nullptr;
  if (!found) throw std::runtime_error(std::string("Paddle's MKL does not provide ") + name);
  return reinterpret_cast<Function*>(found);
}

// Multiplies batches of row-major or column-major matrices into a dense result.
template <typename T>
class Gemm {
 public:
  explicit Gemm(const KernelSpec& spec)
      : a(spec.operand("a"), spec.operand("out").shape),
        b(spec.operand("b"), spec.operand("out").shape) {}

  void operator()(const T* left, const T* right, T* out) const {
    constexpr int kRowMajor = 101;
    const Form x = form_of(a), y = form_of(b);
    const auto multiply = [&](int64_t begin, int64_t end, int threads) {
      const int before = set_threads_(threads);
      for (int64_t n = begin; n < end; ++n) {
        gemm_(kRowMajor, x.transposed, y.transposed, a.rows, b.columns, a.columns, 1,
              left + a.offset(n), x.leading, right + b.offset(n), y.leading, 0,
              out + n * a.rows * b.columns, b.columns);
      }
      set_threads_(before);
    };
    if (a.count < omp_get_max_threads()) return multiply(0, a.count, omp_get_max_threads());
    parallel_for(a.count, a.count * a.rows * a.columns * b.columns,
                 [&](int64_t begin, int64_t end) { multiply(begin, end, 1); });
  }

  const Stack a, b;

 private:
  struct Form {
    int transposed, leading;
  };

  static Form form_of(const Stack& m) {
    constexpr int kAsItIs = 111, kTransposed = 112;
    if (m.across == 1 || m.columns == 1) return {kAsItIs, int(m.rows > 1 ? m.down : m.columns)};
    return {kTransposed, int(m.across)};
  }

  using Routine = void(int, int, int, int, int, int, T, const T*, int, const T*, int, T, T*, int);
  Routine* const gemm_ = from_mkl<Routine>(sizeof(T) == 8 ? "cblas_dgemm" : "cblas_sgemm");
  int (*const set_threads_)(int) = from_mkl<int(int)>("MKL_Set_Num_Threads_Local");
};

class Float64Product : public Kernel {
 public:
  explicit Float64Product(const KernelSpec& spec) : gemm_(spec), out_(spec.operand("out").slot) {}

  void run(void* const* operands, std::byte*) override {
    gemm_(static_cast<double*>(operands[gemm_.a.slot]),
          static_cast<double*>(operands[gemm_.b.slot]), static_cast<double*>(operands[out_]));
  }

 private:
  const Gemm<double> gemm_;
  const size_t out_;
};

// Multiplies dense integer matrices in the narrowest float type that is exact for the data, or in
// integers if none is.
template <typename T>
class IntegerProduct : public Kernel {
 public:
  explicit IntegerProduct(const KernelSpec& spec)
      : narrow_(spec),
        wide_(spec),
        out_(spec.operand("out").slot),
        left_size_(product(spec.operand("a").shape)),
        right_size_(product(spec.operand("b").shape)),
        out_size_(product(spec.operand("out").shape)) {}

  size_t scratch_bytes() const override {
    return (left_size_ + right_size_ + out_size_) * sizeof(double);
  }

  void run(void* const* operands, std::byte* scratch) override {
    const T* const left = static_cast<T*>(operands[wide_.a.slot]);
    const T* const right = static_cast<T*>(operands[wide_.b.slot]);
    T* const out = static_cast<T*>(operands[out_]);
    const double bound = largest(left, left_size_) * largest(right, right_size_) * wide_.a.columns;
    if (bound < 0x1p24) return in_floats(narrow_, left, right, out, scratch);
    if (bound < 0x1p53) return in_floats(wide_, left, right, out, scratch);
    in_integers(left, right, out);
  }

 private:
  static double largest(const T* first, int64_t count) {
    T low = 0, high = 0;
    for (int64_t i = 0; i < count; ++i)
      low = std::min(low, first[i]), high = std::max(high, first[i]);
    return std::max(-double(low), double(high));
  }

  template <typename Float>
  void in_floats(const Gemm<Float>& gemm, const T* left, const T* right, T* out,
                 std::byte* scratch) const {
    Float* const x = reinterpret_cast<Float*>(scratch);
    Float* const y = std::copy_n(left, left_size_, x);
    Float* const sums = std::copy_n(right, right_size_, y);
    gemm(x, y, sums);
    std::transform(sums, sums + out_size_, out, [](Float sum) { return T(int64_t(sum)); });
  }

  // Multiplies in unsigned arithmetic, which gives the same bits as signed and may wrap.
  void in_integers(const T* left, const T* right, T* out) const {
    using Bits = std::make_unsigned_t<T>;
    const Stack &a = wide_.a, &b = wide_.b;
    parallel_for(a.count * a.rows, out_size_ * a.columns, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin, width = b.columns; row < end; ++row) {
        const T* const x = left + a.offset(row / a.rows) + row % a.rows * a.columns;
        const T* y = right + b.offset(row / a.rows);
        Bits* const sums = reinterpret_cast<Bits*>(out + row * width);
        std::fill_n(sums, width, 0);
        for (int64_t k = 0; k < a.columns; ++k, y += width) {
          for (int64_t j = 0; j < width; ++j) sums[j] += Bits(x[k]) * Bits(y[j]);
        }
      }
    });
  }

  const Gemm<float> narrow_;
  const Gemm<double> wide_;
  const size_t out_;
  const int64_t left_size_, right_size_, out_size_;
};

std::unique_ptr<Kernel> make_product(const KernelSpec& spec) {
  const DType dtype = spec.operand("out").dtype;
  if (dtype == DType::kInt32) return std::make_unique<IntegerProduct<int32_t>>(spec);
  if (dtype == DType::kInt64) return std::make_unique<IntegerProduct<int64_t>>(spec);
  return std::make_unique<Float64Product>(spec);
}

const bool registered = (register_kernel("blas.matmul", make_product), true);

}  // namespace
}  // namespace bridge

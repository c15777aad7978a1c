// Implements batched matrix products, with an optional bias and ReLU. cuBLASLt is column-major, and
// so sees each row-major matrix transposed: it is asked for out' = b' a'.
#include <array>

#include "cudnn/context.h"

namespace bridge::gpu {
namespace {

constexpr uint64_t kMaxWorkspace = 32 << 20;  // what NVIDIA recommends for Hopper
constexpr int64_t kOperandAlignment = 16;     // the compiler passes no operand that has less

using MatrixLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

enum { kB, kA, kOut, kOperands };  // in the order that cuBLASLt takes them
using Operands = std::array<Layout, kOperands>;

struct BatchAxis {
  int64_t size = 1;
  std::array<int64_t, kOperands> strides = {};
};

// Returns the batch axes, innermost first, merged wherever all operands step through two as one.
std::vector<BatchAxis> batch_axes(const Operands& operands) {
  std::vector<BatchAxis> axes(1);
  for (size_t axis = operands[kOut].shape.size() - 2; axis-- > 0;) {
    BatchAxis next{operands[kOut].shape[axis]};
    if (next.size == 1) continue;
    BatchAxis& inner = axes.back();
    bool continues = true;
    for (int i = 0; i < kOperands; ++i) {
      next.strides[i] = operands[i].shape[axis] == 1 ? 0 : operands[i].strides[axis];
      continues &= next.strides[i] == inner.strides[i] * inner.size;
    }
    if (inner.size == 1) {
      inner = next;
    } else if (continues) {
      inner.size *= next.size;
    } else {
      axes.push_back(next);
    }
  }
  return axes;
}

template <typename Set, typename Handle, typename Name, typename T>
void describe(Set set, const Handle& handle, Name name, const T& value) {
  check(set(handle.get(), name, &value, sizeof value), "describing a product");
}

bool has_dense_rows(const Layout& matrix) {
  return matrix.shape.back() == 1 || matrix.strides.back() == 1;
}

// Describes the matrix as it is stored: each contiguous row or column is a column to cuBLASLt.
MatrixLayout as_stored(const Layout& matrix, cudaDataType type, int32_t batch, int64_t stride) {
  const size_t last = matrix.shape.size() - 1;
  const size_t dense = has_dense_rows(matrix) ? last : last - 1, other = 2 * last - 1 - dense;
  const int64_t length = matrix.shape[dense], lines = matrix.shape[other];
  auto layout = make<MatrixLayout>("describing a matrix", cublasLtMatrixLayoutCreate, type, length,
                                   lines, lines == 1 ? length : matrix.strides[other]);
  const auto set = cublasLtMatrixLayoutSetAttribute;
  describe(set, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
  describe(set, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride);
  return layout;
}

template <typename T>
class Matmul : public GpuKernel {
 public:
  explicit Matmul(const KernelSpec& spec)
      : operands_{spec.operand("b"), spec.operand("a"), spec.operand("out")},
        bias_(spec.optional_operand("bias")),
        axes_(batch_axes(operands_)) {
    constexpr bool kDouble = std::is_same_v<T, double>;
    constexpr cudaDataType kType = kDouble ? CUDA_R_64F : CUDA_R_32F;
    const bool tf32 = spec.setting<int64_t>("tf32") && operands_[kA].dtype == DType::kFloat32;
    const auto single = tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    product_ = make<decltype(product_)>("describing a product", cublasLtMatmulDescCreate,
                                        kDouble ? CUBLAS_COMPUTE_64F : single, kType);
    const auto transposition = [&](int operand) -> int32_t {
      return has_dense_rows(operands_[operand]) ? CUBLAS_OP_N : CUBLAS_OP_T;
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, transposition(kB));
    set(CUBLASLT_MATMUL_DESC_TRANSB, transposition(kA));
    const bool relu = spec.setting<std::string>("activation") == "relu";
    set(CUBLASLT_MATMUL_DESC_EPILOGUE,
        bias_ ? (relu ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_BIAS)
              : (relu ? CUBLASLT_EPILOGUE_RELU : CUBLASLT_EPILOGUE_DEFAULT));
    if (axes_[0].size > INT32_MAX) throw std::length_error("the batch is too long for cuBLASLt");
    for (int i = 0; i < kOperands; ++i) {
      const auto type = operands_[i].dtype == DType::kBFloat16 ? CUDA_R_16BF : kType;
      layouts_[i] = as_stored(operands_[i], type, axes_[0].size, axes_[0].strides[i]);
    }
    choose_algorithm();
  }

  size_t scratch_bytes() const override { return choice_.workspaceSize; }

 private:
  template <typename Value>
  void set(cublasLtMatmulDescAttributes_t name, const Value& value) {
    describe(cublasLtMatmulDescSetAttribute, product_, name, value);
  }

  int64_t bytes_along(const BatchAxis& axis, int operand) const {
    return axis.strides[operand] * size_of(operands_[operand].dtype);
  }

  void choose_algorithm() {
    const auto wishes = make<Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>>(
        "describing a product", cublasLtMatmulPreferenceCreate);
    const auto wish = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      describe(cublasLtMatmulPreferenceSetAttribute, wishes, name, value);
    };
    const auto alignment = [&](int operand) {
      int64_t bytes = kOperandAlignment;
      for (const BatchAxis& axis : axes_) {
        bytes = std::gcd(bytes, bytes_along(axis, operand));
      }
      return static_cast<uint32_t>(bytes);
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMaxWorkspace);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(kB));
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(kA));
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(kOut));
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(kOut));
    // The heuristic looks at the bias's address, which is not known yet, only for its alignment.
    if (bias_) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, reinterpret_cast<void*>(kOperandAlignment));
    int found = 0;
    check(cublasLtMatmulAlgoGetHeuristic(context_.cublas.get(), product_.get(), layouts_[kB].get(),
                                         layouts_[kA].get(), layouts_[kOut].get(),
                                         layouts_[kOut].get(), wishes.get(), 1, &choice_, &found),
          "choosing an algorithm");
    if (found == 0) throw std::runtime_error("cuBLASLt has no algorithm for it");
    check(choice_.state, "choosing an algorithm");
  }

  void launch(void* const* operands, std::byte* scratch) override {
    if (bias_) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands[bias_->slot]);
    std::array<std::byte*, kOperands> at;
    for (int i = 0; i < kOperands; ++i)
      at[i] = static_cast<std::byte*>(operands[operands_[i].slot]);
    multiply(axes_.size() - 1, at, scratch);
  }

  // Launches the products. cuBLASLt takes one batch axis, so this loops over any others that
  // broadcasting has left.
  void multiply(size_t axis, std::array<std::byte*, kOperands> at, std::byte* scratch) {
    if (axis == 0) {
      const T one = 1, zero = 0;
      return check(cublasLtMatmul(context_.cublas.get(), product_.get(), &one, at[kB],
                                  layouts_[kB].get(), at[kA], layouts_[kA].get(), &zero, at[kOut],
                                  layouts_[kOut].get(), at[kOut], layouts_[kOut].get(),
                                  &choice_.algo, scratch, choice_.workspaceSize, stream()),
                   "multiplying");
    }
    for (int64_t n = 0; n < axes_[axis].size; ++n) {
      multiply(axis - 1, at, scratch);
      for (int i = 0; i < kOperands; ++i) at[i] += bytes_along(axes_[axis], i);
    }
  }

  const Operands operands_;
  const std::optional<Layout> bias_;
  const std::vector<BatchAxis> axes_;
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> product_;
  std::array<MatrixLayout, kOperands> layouts_;
  cublasLtMatmulHeuristicResult_t choice_ = {};
};

const Registered<Matmul<float>> single("cublas.matmul");
const Registered<Matmul<double>> wide("cublas.matmul64");

}  // namespace
}  // namespace bridge::gpu

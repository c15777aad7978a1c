// Multiplies on the host as cuBLASLt's manual says, from the real library's descriptors.
#include <cublasLt.h>

#include "stream.h"

namespace {

template <typename T, typename Get, typename Handle, typename Name>
T attribute(Get get, Handle handle, Name name) {
  T value{};
  size_t written = 0;
  if (get(handle, name, &value, sizeof value, &written) != CUBLAS_STATUS_SUCCESS) abort();
  return value;
}

struct Matrix {
  Matrix(cublasLtMatrixLayout_t layout, bool transposed) {
    const auto get = cublasLtMatrixLayoutGetAttribute;
    rows = attribute<int64_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_ROWS);
    columns = attribute<int64_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_COLS);
    across = attribute<int64_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_LD);
    batch = attribute<int32_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
    next = attribute<int64_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
    type = attribute<uint32_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_TYPE);
    valid = across >= rows;
    if (transposed) std::swap(rows, columns), std::swap(down, across);
  }
  int64_t at(int64_t n, int64_t i, int64_t j) const { return n * next + i * down + j * across; }
  double read(const void* data, int64_t index) const {
    if (type == CUDA_R_64F) return static_cast<const double*>(data)[index];
    if (type == CUDA_R_32F) return static_cast<const float*>(data)[index];
    return __builtin_bit_cast(float, uint32_t{static_cast<const uint16_t*>(data)[index]} << 16);
  }

  int64_t rows, columns, down = 1, across, batch, next;
  uint32_t type;
  bool valid;
};

}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t*) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
  return results[0] = {}, *found = 1, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t product, const void*,
                              const void* A, cublasLtMatrixLayout_t a_layout, const void* B,
                              cublasLtMatrixLayout_t b_layout, const void*, const void*,
                              cublasLtMatrixLayout_t, void* D, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t) {
  const auto get = cublasLtMatmulDescGetAttribute;
  const Matrix a(a_layout, attribute<int32_t>(get, product, CUBLASLT_MATMUL_DESC_TRANSA)),
      b(b_layout, attribute<int32_t>(get, product, CUBLASLT_MATMUL_DESC_TRANSB)),
      d(d_layout, false);
  const auto epilogue = attribute<uint32_t>(get, product, CUBLASLT_MATMUL_DESC_EPILOGUE);
  const auto* bias = attribute<float*>(get, product, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
  if (!a.valid || !b.valid || !d.valid || a.columns != b.rows || a.rows != d.rows ||
      b.columns != d.columns || a.batch != d.batch || b.batch != d.batch) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const auto multiply = [=](auto* out) {
    for (int64_t n = 0; n < d.batch; ++n) {
      for (int64_t i = 0; i < d.rows; ++i) {
        for (int64_t j = 0; j < d.columns; ++j) {
          double sum = epilogue & CUBLASLT_EPILOGUE_BIAS ? bias[i] : 0;
          for (int64_t k = 0; k < b.rows; ++k)
            sum += a.read(A, a.at(n, i, k)) * b.read(B, b.at(n, k, j));
          out[d.at(n, i, j)] = epilogue & CUBLASLT_EPILOGUE_RELU && !(sum > 0) ? 0 : sum;
        }
      }
    }
  };
  enqueue([=] { d.type == CUDA_R_64F ? multiply(static_cast<double*>(D)) : multiply(static_cast<float*>(D)); });
  return CUBLAS_STATUS_SUCCESS;
}

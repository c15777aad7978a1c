// Supplies the CPU kernels that `paddle.nn.quant` lacks. They run the calls that are not compiled.
#include <algorithm>
#include <cmath>

#include "core/weight_only.h"
#include "eager/conversions.h"
#include "eager/supplied.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/kernels/matmul_kernel.h"

namespace bridge::eager::weight_only {
namespace {

using phi::CPUContext;
using phi::DataType;
using phi::DenseTensor;

template <typename... Arguments>
void expect(bool condition, const char* problem, const Arguments&... arguments) {
  if (!condition) PADDLE_THROW(common::errors::InvalidArgument(problem, arguments...));
}

DenseTensor floats(const CPUContext& context, const phi::DDim& shape) {
  DenseTensor tensor;
  context.Alloc<float>(&tensor.Resize(shape));
  return tensor;
}

DenseTensor widened(const CPUContext& context, const DenseTensor& x) {
  if (x.dtype() == DataType::FLOAT32) return x;
  expect(is_half(x.dtype()), "an operand is %s, and not float32 or a half type", x.dtype());
  DenseTensor wide = floats(context, x.dims());
  widen(x.dtype(), static_cast<const uint16_t*>(x.data()), wide.data<float>(), x.numel());
  return wide;
}

// Copies float32 to a result, which may be of a half type.
void store(const CPUContext& context, const DenseTensor& wide, DenseTensor* out) {
  void* const to = context.Alloc(out, out->dtype());
  const float* const from = wide.data<float>();
  if (!is_half(out->dtype())) return void(std::copy_n(from, wide.numel(), static_cast<float*>(to)));
  narrow(out->dtype(), from, static_cast<uint16_t*>(to), wide.numel());
}

int64_t bits_of(const std::string& name, const std::string& prefix) {
  expect(name == prefix + "int8" || name == prefix + "int4",
         "the weight must be %sint8 or %sint4, not %s", prefix, prefix, name);
  return name.back() - '0';
}

// Paddle's `arch` is 0 without a GPU. That stands for the interleaved order wherever it exists.
WeightOnlyLayout layout_for(int64_t terms, int64_t columns, int64_t bits, int arch,
                            int group_size) {
  const bool has_whole_bands = terms % WeightOnlyLayout::kBand == 0;
  expect(arch == 0 || arch == 70 || has_whole_bands,
         "the layout of arch %d needs a multiple of 64 input features, not %d", arch, terms);
  expect(terms % 16 == 0 && columns % 16 == 0,
         "the weight's features must be multiples of 16, not %d by %d", terms, columns);
  expect(group_size == -1 || group_size == 64 || group_size == 128,
         "group_size must be -1, 64 or 128, not %d", group_size);
  return {terms, columns, bits, group_size, arch != 70 && has_whole_bands};
}

// Returns the weight in float32, with a row for each output feature.
DenseTensor transposed_weight(const CPUContext& context, const DenseTensor& weight,
                              const DenseTensor& scale, int64_t bits, int arch, int group_size) {
  expect(weight.dtype() == DataType::INT8 && weight.dims().size() == 2,
         "the weight must be a matrix of int8");
  const int64_t terms = weight.dims()[1], columns = weight.dims()[0] * 8 / bits;
  const WeightOnlyLayout layout = layout_for(terms, columns, bits, arch, group_size);
  const phi::DDim needed =
      group_size > 0 ? phi::DDim{layout.group_of(terms - 1) + 1, columns} : phi::DDim{columns};
  expect(scale.dims() == needed, "the scales have shape [%s], but their weight needs [%s]",
         scale.dims(), needed);

  const DenseTensor wide_scale = widened(context, scale);
  const float* const scales = wide_scale.data<float>();
  const auto* const bytes = static_cast<const uint8_t*>(weight.data());
  std::vector<int64_t> down(terms), groups(terms);
  for (int64_t k = 0; k < terms; ++k) {
    down[k] = layout.term_offset(k), groups[k] = layout.group_of(k) * columns;
  }
  DenseTensor result = floats(context, {columns, terms});
  float* to = result.data<float>();
  for (int64_t j = 0; j < columns; ++j) {
    for (int64_t k = 0, across = layout.column_offset(j); k < terms; ++k) {
      *to++ = layout.code(bytes, down[k] + across) * scales[groups[k] + j];
    }
  }
  return result;
}

void linear(const CPUContext& context, const DenseTensor& x, const DenseTensor& weight,
            const paddle::optional<DenseTensor>& bias, const DenseTensor& scale,
            const std::string& weight_dtype, int arch, int group_size, DenseTensor* out) {
  const DenseTensor matrix =
      transposed_weight(context, weight, scale, bits_of(weight_dtype, ""), arch, group_size);
  const int64_t columns = matrix.dims()[0];
  expect(!bias || bias->numel() == columns, "the bias must have %d elements", columns);
  if (out->numel() == 0) return void(context.Alloc(out, out->dtype()));
  DenseTensor product = floats(context, out->dims());
  phi::MatmulKernel<float>(context, widened(context, x), matrix, false, true, &product);
  if (bias) {
    const DenseTensor wide_bias = widened(context, *bias);
    float* const end = product.data<float>() + product.numel();
    for (float* row = product.data<float>(); row < end; row += columns) {
      std::transform(row, row + columns, wide_bias.data<float>(), row, std::plus<>());
    }
  }
  store(context, product, out);
}

void dequantize(const CPUContext& context, const DenseTensor& x, const DenseTensor& scale,
                const std::string& algo, int group_size, DenseTensor* out) {
  const DenseTensor matrix =
      transposed_weight(context, x, scale, bits_of(algo, "weight_only_"), 0, group_size);
  const int64_t columns = matrix.dims()[0], terms = matrix.dims()[1];
  DenseTensor result = floats(context, {terms, columns});
  const float* const from = matrix.data<float>();
  float* to = result.data<float>();
  for (int64_t k = 0; k < terms; ++k) {
    for (int64_t j = 0; j < columns; ++j) *to++ = from[j * terms + k];
  }
  store(context, result, &out->Resize(result.dims()));
}

// Quantises float32, as Paddle's own kernel does the half types.
void quantize(const CPUContext& context, const DenseTensor& x, const std::string& algo, int arch,
              int group_size, DenseTensor* out, DenseTensor* scale) {
  const int64_t terms = x.dims()[0], columns = x.dims()[1], bits = bits_of(algo, "weight_only_");
  const WeightOnlyLayout layout = layout_for(terms, columns, bits, arch, group_size);
  const float *const from = x.data<float>(), limit = (1 << (bits - 1)) - 1;
  float* const scales = context.Alloc<float>(scale);
  auto* const bytes = reinterpret_cast<uint8_t*>(context.Alloc<int8_t>(out));
  std::fill_n(scales, scale->numel(), 0);
  std::fill_n(bytes, out->numel(), 0);
  std::vector<int64_t> across(columns);
  for (int64_t j = 0; j < columns; ++j) across[j] = layout.column_offset(j);
  for (int64_t k = 0; k < terms; ++k) {
    float* const steps = scales + layout.group_of(k) * columns;
    for (int64_t j = 0; j < columns; ++j) {
      const float step = std::abs(from[k * columns + j]) / limit;
      if (step > steps[j] || std::isnan(step)) steps[j] = step;
    }
  }
  for (int64_t k = 0; k < terms; ++k) {
    const float* const steps = scales + layout.group_of(k) * columns;
    for (int64_t j = 0, down = layout.term_offset(k); j < columns; ++j) {
      const float code = std::round(from[k * columns + j] / steps[j]);
      layout.put(bytes, down + across[j], std::isnan(code) ? 0 : std::clamp(code, -limit, limit));
    }
  }
}

const auto kFloats = {DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16};
const bool are_supplied = supply<linear>("weight_only_linear", kFloats) &&
                          supply<dequantize>("weight_dequantize", kFloats) &&
                          supply<quantize>("weight_quantize", {DataType::FLOAT32});

}  // namespace
}  // namespace bridge::eager::weight_only

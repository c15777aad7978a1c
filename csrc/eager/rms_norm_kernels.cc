// Supplies RMS norm, for which Paddle has only GPU kernels. These run the calls that are not
// compiled.
#include <cmath>
#include <numeric>

#include "eager/supplied.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/common/amp_type_traits.h"

namespace bridge::eager::rms_norm {
namespace {

using phi::CPUContext;
using phi::DataType;
using phi::DenseTensor;
using Scale = paddle::optional<DenseTensor>;
using Shape = std::vector<int64_t>;

// This is the type of the arithmetic, which is float32 for a half type.
template <typename T>
using Wide = typename phi::dtype::MPTypeTrait<T>::Type;

template <typename T>
Wide<T> wide(T x) {
  return static_cast<Wide<T>>(x);
}

// Returns the number of elements in a row, after checking that the operands have such rows.
int64_t width_of(const DenseTensor& x, const Scale& scale, const Shape& row) {
  const Shape shape = common::vectorize(x.dims());
  const int64_t width = std::accumulate(row.begin(), row.end(), int64_t{1}, std::multiplies());
  if (row.size() > shape.size() || !std::equal(row.rbegin(), row.rend(), shape.rbegin()) ||
      (scale && scale->numel() != width)) {
    PADDLE_THROW(common::errors::InvalidArgument(
        "rms_norm needs an input and a weight that end in the shape [%s]", common::make_ddim(row)));
  }
  return width;
}

template <typename T>
void forward(const CPUContext& context, const DenseTensor& x, const Scale& scale, const Shape& row,
             double epsilon, DenseTensor* y, DenseTensor* invvar) {
  const int64_t width = width_of(x, scale, row), rows = invvar->numel();
  const T* const gains = scale ? scale->data<T>() : nullptr;
  const T* from = x.data<T>();
  T* to = context.Alloc<T>(y);
  Wide<T>* const inverses = context.Alloc<Wide<T>>(invvar);
  for (int64_t i = 0; i < rows; ++i, from += width, to += width) {
    double squares = 0;
    for (int64_t j = 0; j < width; ++j) squares += wide(from[j]) * wide(from[j]);
    const Wide<T> inverse = inverses[i] =
        1 / std::sqrt(Wide<T>(squares) / width + Wide<T>(epsilon));
    for (int64_t j = 0; j < width; ++j) {
      to[j] = static_cast<T>(wide(from[j]) * inverse * (gains ? wide(gains[j]) : 1));
    }
  }
}

template <typename T>
void backward(const CPUContext& context, const DenseTensor& x, const Scale& scale,
              const DenseTensor& invvar, const DenseTensor& y_grad, const Shape& row, double,
              DenseTensor* x_grad, DenseTensor* scale_grad) {
  const int64_t width = width_of(x, scale, row), rows = invvar.numel();
  const T* const gains = scale ? scale->data<T>() : nullptr;
  const T *from = x.data<T>(), *dy = y_grad.data<T>();
  T* const dx = x_grad ? context.Alloc<T>(x_grad) : nullptr;
  std::vector<double> dgains(width);
  for (int64_t i = 0; i < rows; ++i, from += width, dy += width) {
    const Wide<T> inverse = invvar.data<Wide<T>>()[i];
    const auto normed = [&](int64_t j) { return wide(from[j]) * inverse; };
    const auto dnormed = [&](int64_t j) { return wide(dy[j]) * (gains ? wide(gains[j]) : 1); };
    double along = 0;
    for (int64_t j = 0; j < width; ++j) {
      along += dnormed(j) * normed(j);
      dgains[j] += wide(dy[j]) * normed(j);
    }
    for (int64_t j = 0; dx && j < width; ++j) {
      dx[i * width + j] =
          static_cast<T>((dnormed(j) - normed(j) * Wide<T>(along / width)) * inverse);
    }
  }
  if (scale && scale_grad) {
    std::transform(dgains.begin(), dgains.end(), context.Alloc<T>(scale_grad),
                   [](double sum) { return static_cast<T>(Wide<T>(sum)); });
  }
}

template <typename T>
bool supply_both(DataType dtype) {
  return supply<forward<T>>("rms_norm", {dtype}) && supply<backward<T>>("rms_norm_grad", {dtype});
}

const bool are_supplied = supply_both<float>(DataType::FLOAT32) &&
                          supply_both<double>(DataType::FLOAT64) &&
                          supply_both<phi::dtype::float16>(DataType::FLOAT16) &&
                          supply_both<phi::dtype::bfloat16>(DataType::BFLOAT16);

}  // namespace
}  // namespace bridge::eager::rms_norm

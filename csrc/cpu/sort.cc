// The positions of each row's first elements in sorted order.
#include <algorithm>
#include <numeric>

#include "core/kernel.h"
#include "cpu/parallel.h"

namespace bridge {
namespace {

// Each is the standard algorithm that Paddle uses for the case, so ties come out as they do there.
enum class Method { kStable, kSort, kTop, kSelect };
const std::map<std::string, Method> kMethods = {{"stable", Method::kStable},
                                                {"sort", Method::kSort},
                                                {"top", Method::kTop},
                                                {"select", Method::kSelect}};

template <typename T>
void rank_row(const void* data, int64_t row, int64_t length, int64_t count, bool descending,
              Method method, int64_t* order) {
  const T* values = static_cast<const T*>(data) + row * length;
  const auto precedes = [&](int64_t i, int64_t j) {  // NaN is the largest value
    const T a = values[descending ? j : i], b = values[descending ? i : j];
    return a < b || (b != b && a == a);
  };
  int64_t* const end = order + length;
  std::iota(order, end, 0);
  if (method == Method::kStable) return std::stable_sort(order, end, precedes);
  if (method == Method::kSort) return std::sort(order, end, precedes);
  if (64 * count < length) return std::partial_sort(order, order + count, end, precedes);
  std::nth_element(order, order + count - 1, end, precedes);
  if (method == Method::kTop) std::sort(order, order + count - 1, precedes);
}

using RankRow = decltype(&rank_row<float>);

const std::map<DType, RankRow> kRankRow = {
    {DType::kBool, rank_row<uint8_t>},  {DType::kInt8, rank_row<int8_t>},
    {DType::kUInt8, rank_row<uint8_t>}, {DType::kInt32, rank_row<int32_t>},
    {DType::kInt64, rank_row<int64_t>}, {DType::kFloat32, rank_row<float>},
    {DType::kFloat64, rank_row<double>}};

class Argsort : public Kernel {
 public:
  explicit Argsort(const KernelSpec& spec)
      : x_(spec.operand("x")),
        out_(spec.operand("out")),
        rank_row_(kRankRow.at(x_.dtype)),
        descending_(spec.setting<int64_t>("descending")),
        method_(kMethods.at(spec.setting<std::string>("method"))) {}

  size_t scratch_bytes() const override {
    return omp_get_max_threads() * x_.shape.back() * sizeof(int64_t);
  }

  void run(void* const* operands, std::byte* scratch) override {
    const int64_t length = x_.shape.back(), count = out_.shape.back();
    if (count == 0) return;
    auto* out = static_cast<int64_t*>(operands[out_.slot]);
    constexpr int64_t kWorkPerElement = 16;
    const int64_t size = product(x_.shape);
    parallel_for(size / length, size * kWorkPerElement, [&](int64_t begin, int64_t end) {
      int64_t* order = reinterpret_cast<int64_t*>(scratch) + omp_get_thread_num() * length;
      for (int64_t row = begin; row < end; ++row) {
        rank_row_(operands[x_.slot], row, length, count, descending_, method_, order);
        std::copy_n(order, count, out + row * count);
      }
    });
  }

 private:
  const Layout x_;
  const Layout out_;
  const RankRow rank_row_;
  const bool descending_;
  const Method method_;
};

const Registered<Argsort> argsort("argsort");

}  // namespace
}  // namespace bridge

// Implements argsort and top-k: finds the positions of each row's first elements in sorted order.
#include <algorithm>

#include "core/kernel.h"
#include "cpu/parallel.h"

namespace bridge {
namespace {

// Names the standard algorithm that Paddle uses for each case, so that ties break as they do there.
enum class Method { kStable, kSort, kTop, kSelect };
const std::map<std::string, Method> kMethods = {{"stable", Method::kStable},
                                                {"sort", Method::kSort},
                                                {"top", Method::kTop},
                                                {"select", Method::kSelect}};

// Pairs a value with its position. Sorting both saves a random access for each comparison.
template <typename T>
struct Entry {
  T value;
  int64_t position;
};

template <typename Entries, typename Precedes>
void order(Entries first, Entries end, int64_t count, Method method, const Precedes& precedes) {
  if (method == Method::kStable) return std::stable_sort(first, end, precedes);
  if (method == Method::kSort) return std::sort(first, end, precedes);
  if (64 * count < end - first) return std::partial_sort(first, first + count, end, precedes);
  std::nth_element(first, first + count - 1, end, precedes);
  if (method == Method::kTop) std::sort(first, first + count - 1, precedes);
}

template <typename T>
void rank_row(const void* data, int64_t row, int64_t length, int64_t count, bool descending,
              Method method, std::byte* scratch, int64_t* out) {
  const T* const values = static_cast<const T*>(data) + row * length;
  auto* const entries = reinterpret_cast<Entry<T>*>(scratch);
  for (int64_t i = 0; i < length; ++i) entries[i] = {values[i], i};
  const auto less = [](const Entry<T>& a, const Entry<T>& b) {  // NaN is the largest value
    return !(a.value >= b.value) && a.value == a.value;
  };
  if (descending) {
    order(entries, entries + length, count, method, [&](auto& a, auto& b) { return less(b, a); });
  } else {
    order(entries, entries + length, count, method, less);
  }
  for (int64_t i = 0; i < count; ++i) out[i] = entries[i].position;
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
    return omp_get_max_threads() * x_.shape.back() * sizeof(Entry<int64_t>);
  }

  void run(void* const* operands, std::byte* scratch) override {
    const int64_t length = x_.shape.back(), count = out_.shape.back();
    if (count == 0) return;
    auto* out = static_cast<int64_t*>(operands[out_.slot]);
    constexpr int64_t kWorkPerElement = 16;
    const int64_t size = product(x_.shape);
    parallel_for(size / length, size * kWorkPerElement, [&](int64_t begin, int64_t end) {
      std::byte* const own = scratch + omp_get_thread_num() * length * sizeof(Entry<int64_t>);
      for (int64_t row = begin; row < end; ++row) {
        rank_row_(operands[x_.slot], row, length, count, descending_, method_, own,
                  out + row * count);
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

// Implements scatter and scatter-add of rows, at indices that are known only at run time.
#include <algorithm>
#include <cstring>

#include "core/kernel.h"
#include "cpu/parallel.h"

namespace bridge {
namespace {

// Applies the updates, of `count` rows with `width` elements, that fall in rows [begin, end).
template <typename T, bool kAccumulate>
void update_rows(void* out, const void* updates, const int64_t* rows, int64_t count, int64_t width,
                 int64_t begin, int64_t end) {
  const auto update = [&](auto width) {
    for (int64_t i = 0; i < count; ++i) {
      if (rows[i] < begin || rows[i] >= end) continue;
      T* __restrict const to = static_cast<T*>(out) + rows[i] * width;
      const T* __restrict const from = static_cast<const T*>(updates) + i * width;
      for (int64_t j = 0; j < width; ++j) to[j] = kAccumulate ? to[j] + from[j] : from[j];
    }
  };
  width == 1 ? update(std::integral_constant<int64_t, 1>()) : update(width);
}

using UpdateRows = decltype(&update_rows<float, true>);

// Picks the loop for a type. Integers are unsigned, which gives the same bits and may wrap.
template <bool kAccumulate>
UpdateRows for_type(DType dtype) {
  if (dtype == DType::kFloat32) return update_rows<float, kAccumulate>;
  if (dtype == DType::kFloat64) return update_rows<double, kAccumulate>;
  const std::map<size_t, UpdateRows> by_size = {{1, update_rows<uint8_t, kAccumulate>},
                                                {2, update_rows<uint16_t, kAccumulate>},
                                                {4, update_rows<uint32_t, kAccumulate>},
                                                {8, update_rows<uint64_t, kAccumulate>}};
  return by_size.at(size_of(dtype));
}

class ScatterRows : public Kernel {
 public:
  explicit ScatterRows(const KernelSpec& spec)
      : base_(spec.optional_operand("base")),
        rows_(spec.operand("rows")),
        updates_(spec.operand("updates")),
        out_(spec.operand("out")),
        update_(spec.setting<int64_t>("accumulate") ? for_type<true>(out_.dtype)
                                                    : for_type<false>(out_.dtype)) {}

  // Gives each thread a range of the output's rows, so the order of additions never varies.
  void run(void* const* operands, std::byte*) override {
    const size_t row_bytes = out_.shape[1] * size_of(out_.dtype);
    const auto* rows = static_cast<const int64_t*>(operands[rows_.slot]);
    const auto* updates = static_cast<const std::byte*>(operands[updates_.slot]);
    auto* out = static_cast<std::byte*>(operands[out_.slot]);
    const int64_t work = product(out_.shape) + product(updates_.shape);
    parallel_for(out_.shape[0], work, [&](int64_t begin, int64_t end) {
      const size_t offset = begin * row_bytes, bytes = (end - begin) * row_bytes;
      if (!base_) {
        std::memset(out + offset, 0, bytes);
      } else if (operands[base_->slot] != out) {
        std::memcpy(out + offset, static_cast<std::byte*>(operands[base_->slot]) + offset, bytes);
      }
      update_(out, updates, rows, rows_.shape[0], out_.shape[1], begin, end);
    });
  }

 private:
  const std::optional<Layout> base_;
  const Layout rows_;
  const Layout updates_;
  const Layout out_;
  const UpdateRows update_;
};

const Registered<ScatterRows> scatter_rows("scatter_rows");

}  // namespace
}  // namespace bridge

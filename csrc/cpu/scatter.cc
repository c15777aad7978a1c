// Writes or adds rows at positions that the data gives.
#include <algorithm>
#include <cstring>

#include "core/kernel.h"
#include "cpu/parallel.h"

namespace bridge {
namespace {

template <typename T>
void add_row(std::byte* to, const std::byte* from, size_t bytes) {
  T* sums = reinterpret_cast<T*>(to);
  const T* terms = reinterpret_cast<const T*>(from);
  for (size_t i = 0; i < bytes / sizeof(T); ++i) sums[i] += terms[i];
}

void set_row(std::byte* to, const std::byte* from, size_t bytes) { std::memcpy(to, from, bytes); }

using CombineRow = decltype(&set_row);

// Unsigned arithmetic gives the same bits as signed, and may wrap.
const std::map<DType, CombineRow> kAddRow = {
    {DType::kInt8, add_row<uint8_t>},   {DType::kUInt8, add_row<uint8_t>},
    {DType::kInt32, add_row<uint32_t>}, {DType::kInt64, add_row<uint64_t>},
    {DType::kFloat32, add_row<float>},  {DType::kFloat64, add_row<double>}};

class ScatterRows : public Kernel {
 public:
  explicit ScatterRows(const KernelSpec& spec)
      : base_(spec.optional_operand("base")),
        rows_(spec.operand("rows")),
        updates_(spec.operand("updates")),
        out_(spec.operand("out")),
        combine_(spec.setting<int64_t>("accumulate") ? kAddRow.at(out_.dtype) : set_row) {}

  // Each thread owns a range of the output's rows, so the order of additions never varies.
  void run(void* const* operands, std::byte*) override {
    const size_t row_bytes = out_.shape[1] * size_of(out_.dtype);
    const auto* rows = static_cast<const int64_t*>(operands[rows_.slot]);
    const auto* updates = static_cast<const std::byte*>(operands[updates_.slot]);
    auto* out = static_cast<std::byte*>(operands[out_.slot]);
    const int64_t work = product(out_.shape) + product(updates_.shape);
    parallel_for(out_.shape[0], work, [&](int64_t begin, int64_t end) {
      const size_t offset = begin * row_bytes, bytes = (end - begin) * row_bytes;
      if (base_) {
        std::memcpy(out + offset, static_cast<std::byte*>(operands[base_->slot]) + offset, bytes);
      } else {
        std::memset(out + offset, 0, bytes);
      }
      for (int64_t i = 0; i < rows_.shape[0]; ++i) {
        if (rows[i] < begin || rows[i] >= end) continue;
        combine_(out + rows[i] * row_bytes, updates + i * row_bytes, row_bytes);
      }
    });
  }

 private:
  const std::optional<Layout> base_;
  const Layout rows_;
  const Layout updates_;
  const Layout out_;
  const CombineRow combine_;
};

const Registered<ScatterRows> scatter_rows("scatter_rows");

}  // namespace
}  // namespace bridge

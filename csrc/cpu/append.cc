// Writes new rows into the room at the end of a cache. Where the result is the cache's own memory,
// nothing else is copied.
#include <cstring>

#include "core/kernel.h"

namespace bridge {
namespace {

class Append : public Kernel {
 public:
  explicit Append(const KernelSpec& spec)
      : cache_(spec.operand("cache")), rows_(spec.operand("rows")), out_(spec.operand("out").slot) {
    const auto axis = cache_.shape.begin() + spec.setting<int64_t>("axis");
    const int64_t slice = product({axis + 1, cache_.shape.end()}) * size_of(cache_.dtype);
    count_ = product({cache_.shape.begin(), axis});
    pitch_ = *axis * slice;
    start_ = spec.dim("length") * slice;
    added_ = rows_.shape[spec.setting<int64_t>("axis")] * slice;
  }

  void run(void* const* operands, std::byte*) override {
    auto* const out = static_cast<std::byte*>(operands[out_]);
    const auto* const rows = static_cast<const std::byte*>(operands[rows_.slot]);
    if (out != operands[cache_.slot]) std::memcpy(out, operands[cache_.slot], count_ * pitch_);
    for (int64_t i = 0; i < count_; ++i) {
      std::memcpy(out + i * pitch_ + start_, rows + i * added_, added_);
    }
  }

 private:
  const Layout cache_, rows_;
  const size_t out_;
  int64_t count_;
  int64_t pitch_, start_, added_;  // in bytes
};

const Registered<Append> append("append");

}  // namespace
}  // namespace bridge

// Defines what the two implementations of attention share: their operands, and the softmax of a
// row. The op is declared in bridge/ir/fused/attention.py.
#pragma once

#include <limits>

#include "core/kernel.h"
#include "cpu/panels.h"
#include "cpu/parallel.h"
#include "cpu/rounding.h"

namespace bridge::tiles {

class Attention : public Kernel {
 protected:
  // As in bridge/ir/fused/softmax.py the exponent has a floor, so a wholly masked row is uniform.
  static constexpr float kFloor = -64;
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  // A group is one head of keys and values, in one sequence of the batch. Its rows are the queries
  // of all heads that share it, with those of one position side by side.
  struct Group {
    void* const* operands;
    int64_t sequence, head;
  };

  struct Row {
    const float *query, *mask;
    const uint8_t* visible;
    float* out;
  };

  explicit Attention(const KernelSpec& spec)
      : query_(spec.operand("query")),
        keys_(spec.operand("keys")),
        values_(spec.operand("values")),
        out_(spec.operand("out")),
        mask_(spec.optional_operand("mask")),
        visible_(spec.optional_operand("visible")),
        scale_(spec.setting<double>("scale")),
        gain_(spec.setting<double>("gain")),
        product_type_(stored_as(spec, "product")),
        scaled_type_(stored_as(spec, "scaled")),
        masked_type_(stored_as(spec, "masked")),
        weights_type_(stored_as(spec, "weights")) {}

  Group group(void* const* operands, int64_t number) const {
    return {operands, number / heads_, number % heads_};
  }

  Row row(const Group& group, int64_t number) const {
    const int64_t head = group.head * sharers_ + number % sharers_, position = number / sharers_;
    const auto in = [&](const Layout& x) {
      return address(x, {group.operands, group.sequence, head}, position, 0);
    };
    return {static_cast<float*>(in(query_)), mask_ ? static_cast<float*>(in(*mask_)) : nullptr,
            visible_ ? static_cast<uint8_t*>(in(*visible_)) : nullptr,
            static_cast<float*>(in(out_))};
  }

  // These return some positions of a group's keys or values. Floats are read where they lie, and a
  // half type is widened into `spare`, which has `spare_floats(positions.count)` elements.
  template <int kLanes>
  BRIDGE_INLINE Matrix keys(const Group& group, Range positions, float* spare) const {
    return as_floats<kLanes>(keys_, address(keys_, group, 0, positions.first), key_width_,
                             positions.count, spare);
  }

  template <int kLanes>
  BRIDGE_INLINE Matrix values(const Group& group, Range positions, float* spare) const {
    return as_floats<kLanes>(values_, address(values_, group, positions.first, 0), positions.count,
                             value_width_, spare);
  }

  int64_t spare_floats(int64_t positions) const {
    const bool are_floats = keys_.dtype == DType::kFloat32 && values_.dtype == DType::kFloat32;
    return are_floats ? 0 : padded(positions * std::max(key_width_, value_width_));
  }

  // The next three are the steps of the softmax, on part of a row that is padded to whole vectors.
  // This one scales and masks the products, and returns the largest.
  template <int kLanes>
  BRIDGE_INLINE float score(const Row row, Range positions, float* scores) const {
    const int64_t first = positions.first, count = positions.count;
    using S = Simd<kLanes>;
    const float scale = scale_, gain = gain_;
    const bool rounds = rounds_scores_;
    auto largest = typename S::Floats{} + std::numeric_limits<float>::lowest();
    const auto step = [&](int64_t j, int64_t left) BRIDGE_INLINE {
      auto x = S::load(scores + j);
      x = rounds ? rounded<kLanes>(rounded<kLanes>(x, product_type_) * scale, scaled_type_)
                 : x * scale;
      if (row.visible) x = load_flags<kLanes>(row.visible + first + j, left) != 0 ? x : 0;
      if (row.mask) x += S::load(row.mask + first + j, left);
      x = (rounds ? rounded<kLanes>(x, masked_type_) : x) * gain;
      if (left < kLanes) x = lane_numbers<kLanes>() < static_cast<int32_t>(left) ? x : -kInfinity;
      S::store(scores + j, x);
      largest = x > largest ? x : largest;
    };
    int64_t j = 0;
    for (; j + kLanes <= count; j += kLanes) step(j, kLanes);
    if (j < count) step(j, count - j);
    return largest_of<kLanes>(largest);
  }

  // Replaces scores by their weights, and returns the sum of those.
  template <int kLanes>
  BRIDGE_INLINE static float exponentiate(float* scores, int64_t count, float peak) {
    using S = Simd<kLanes>;
    typename S::Floats sums{};
    for (int64_t j = 0; j < count; j += kLanes) {
      const auto weights = S::exp(S::load(scores + j) - peak, kFloor);
      S::store(scores + j, weights);
      sums += j + kLanes <= count ? weights : S::load(scores + j, count - j);
    }
    return sum_of<kLanes>(sums);
  }

  // Normalises and rounds weights. If they are not rounded, it is cheaper to divide the result.
  template <int kLanes>
  BRIDGE_INLINE void round_weights(float* weights, int64_t count, float total) const {
    using S = Simd<kLanes>;
    for (int64_t j = 0; j < count; j += kLanes)
      S::store(weights + j, rounded<kLanes>(S::load(weights + j) / total, weights_type_));
  }

  template <int kLanes>
  BRIDGE_INLINE static float sum_of(const typename Simd<kLanes>::Floats& x) {
    return Simd<kLanes>::across_lanes(x, [](auto& a, const auto& b) BRIDGE_INLINE { a += b; });
  }

  template <int kLanes>
  BRIDGE_INLINE static float largest_of(const typename Simd<kLanes>::Floats& x) {
    return Simd<kLanes>::across_lanes(
        x, [](auto& a, const auto& b) BRIDGE_INLINE { a = b > a ? b : a; });
  }

  static constexpr int64_t padded(int64_t columns) { return round_up(columns, kPanel); }

  const Layout query_, keys_, values_, out_;
  const std::optional<Layout> mask_, visible_;
  const float scale_, gain_;
  const DType product_type_, scaled_type_, masked_type_, weights_type_;
  const bool rounds_scores_ = product_type_ != DType::kFloat32 || scaled_type_ != DType::kFloat32 ||
                              masked_type_ != DType::kFloat32;
  const bool rounds_weights_ = weights_type_ != DType::kFloat32;
  const int64_t heads_ = keys_.shape[1], sharers_ = query_.shape[1] / heads_;
  const int64_t groups_ = query_.shape[0] * heads_, rows_ = sharers_ * query_.shape[2];
  const int64_t length_ = keys_.shape[3], key_width_ = keys_.shape[2], value_width_ = out_.shape[3];
  const int threads_ = omp_get_max_threads();

 private:
  static DType stored_as(const KernelSpec& spec, const std::string& stage) {
    const std::string name = spec.setting_or<std::string>(stage, "");
    return name == "bfloat16"  ? DType::kBFloat16
           : name == "float16" ? DType::kFloat16
                               : DType::kFloat32;
  }

  static void* address(const Layout& x, const Group& at, int64_t row, int64_t column) {
    const int64_t* const strides = x.strides.data();
    const int64_t offset =
        at.sequence * strides[0] + at.head * strides[1] + row * strides[2] + column * strides[3];
    return static_cast<std::byte*>(at.operands[x.slot]) +
           offset * static_cast<int64_t>(size_of(x.dtype));
  }

  // Returns a block whose rows or columns are contiguous as floats, in the same orientation.
  template <int kLanes>
  BRIDGE_INLINE static Matrix as_floats(const Layout& x, void* first, int64_t rows, int64_t columns,
                                        float* spare) {
    const bool by_rows = x.strides[3] == 1 || x.shape[3] == 1;
    const int64_t lines = by_rows ? rows : columns, width = by_rows ? columns : rows;
    int64_t stride = x.strides[by_rows ? 2 : 3];
    if (x.dtype != DType::kFloat32) {
      for (int64_t line = 0; line < lines; ++line) {
        const auto* const halves = static_cast<uint16_t*>(first) + line * stride;
        if (x.dtype == DType::kFloat16) {
          widen<kLanes, Float16>(halves, width, spare + line * width);
        } else {
          widen<kLanes, BFloat16>(halves, width, spare + line * width);
        }
      }
      first = spare, stride = width;
    }
    return {static_cast<float*>(first), rows, columns, by_rows ? stride : 1, by_rows ? 1 : stride};
  }
};

std::unique_ptr<Kernel> streamed_attention(const KernelSpec& spec);

}  // namespace bridge::tiles

// Computes attention for many queries, as in a prompt or an encoder. It packs a head's keys and
// values, and then takes a block of queries at a time, so the matrix of scores is never stored.
#include "cpu/attention.h"

#include <cmath>
#include <utility>

namespace bridge::tiles {
namespace {

constexpr int64_t kBlockRows = 4 * kRows;  // which share each panel while it is in the L1 cache
constexpr int64_t kBlockPositions = 256;   // whose values fit there too
constexpr float kHidden = -2048;           // a mask at or below this is meant to hide its position

class PackedAttention : public Attention {
 public:
  explicit PackedAttention(const KernelSpec& spec) : Attention(spec) {}

  size_t scratch_bytes() const override { return threads_ * thread_floats_ * sizeof(float); }
  std::string implementation() const override { return "packed"; }

  void run(void* const* operands, std::byte* scratch) override {
    const Split blocks = Split::at_most(kBlockRows, rows_, kRows);
    share_tasks(groups_ * blocks.parts, product(out_.shape) * length_, [&](Tasks& tasks) {
      Workspace mine =
          workspace(reinterpret_cast<float*>(scratch) + tasks.thread() * thread_floats_);
      for (int64_t task, packed = -1; tasks.take(task);) {
        const int64_t number = task / blocks.parts;
        if (std::exchange(packed, number) != number)
          vectorised([&](auto lanes)
                         BRIDGE_INLINE { prepare<lanes>(group(operands, number), mine); });
        vectorised([&](auto lanes) BRIDGE_INLINE {
          attend<lanes>(group(operands, number), blocks[task % blocks.parts], mine);
        });
      }
    });
  }

 private:
  struct Workspace {
    float *keys, *values;  // in panels
    float* tails;  // for each panel of positions, the values from there on, at the floor's weight
    float *scores, *sums, *spare;
    float largest_key;
  };

  Workspace workspace(float* next) const {
    const auto take = [&](int64_t floats) { return std::exchange(next, next + floats); };
    return {take(key_floats_),
            take(value_floats_),
            take(tail_floats_),
            take(kBlockRows * score_stride_),
            take(kBlockRows * sum_stride_),
            next,
            0};
  }

  template <int kLanes>
  BRIDGE_INLINE void prepare(const Group& group, Workspace& mine) const {
    using S = Simd<kLanes>;
    pack<kLanes>(keys<kLanes>(group, {0, length_}, mine.spare), mine.keys);
    pack<kLanes>(values<kLanes>(group, {0, length_}, mine.spare), mine.values);
    if (!may_skip_) return;
    typename S::Floats largest{}, invalid{};
    for (int64_t i = 0; i < key_floats_; i += kLanes) {
      const auto size = S::abs(S::load(mine.keys + i));
      largest = size > largest ? size : largest;
      invalid = size != size ? kInfinity : invalid;
    }
    mine.largest_key = largest_of<kLanes>(largest + invalid);
    for (int64_t column = 0; column < sum_stride_; column += kLanes) {
      typename S::Floats tail{};
      for (int64_t j = length_ - 1; j >= 0; --j) {
        tail += S::load(mine.values + in_panels(j, column, length_)) * std::exp(kFloor);
        if (j % kPanel == 0) S::store(mine.tails + j / kPanel * sum_stride_ + column, tail);
      }
    }
  }

  // Returns how many positions need a score. A causal or padding mask puts the rest at the
  // softmax's floor whatever their products are, as a bound on those proves.
  template <int kLanes>
  BRIDGE_INLINE int64_t reach(const Row& row, float largest_key) const {
    using S = Simd<kLanes>;
    typename S::Floats mask, hidden = typename S::Floats{} - kInfinity, sizes{};
    int64_t first = round_up(length_, kLanes);
    while (true) {
      if ((first -= kLanes) < 0) return length_;
      mask = S::load(row.mask + first, length_ - first);
      mask = lane_numbers<kLanes>() < static_cast<int32_t>(length_ - first) ? mask : -kInfinity;
      if (S::any(~(mask <= kHidden))) break;
      hidden = mask > hidden ? mask : hidden;
    }
    for (int64_t k = 0; k < key_width_; k += kLanes)
      sizes += S::abs(S::load(row.query + k, key_width_ - k));
    const float bound = sum_of<kLanes>(sizes) * largest_key * std::abs(scale_);
    const float gap = largest_of<kLanes>(mask) - largest_of<kLanes>(hidden);
    const bool is_certain = (gap - 3 * bound) * gain_ > -2 * kFloor;  // with room for rounding
    return is_certain ? std::min(padded(first + kLanes), length_) : length_;
  }

  template <int kLanes>
  BRIDGE_INLINE void attend(const Group& group, Range block, const Workspace& mine) const {
    using S = Simd<kLanes>;
    const int64_t score_stride = score_stride_, sum_stride = sum_stride_;
    float *const scores = mine.scores, *const sums = mine.sums;
    Row rows[kBlockRows];
    int64_t length = may_skip_ ? 0 : length_;
    for (int64_t i = block.count - 1; i >= 0; --i) {
      rows[i] = row(group, block.first + i);
      if (length < length_) length = std::max(length, reach<kLanes>(rows[i], mine.largest_key));
    }

    for_each_tile<kLanes>(
        block.count, length, [&](auto& tile, int64_t top, int64_t left) BRIDGE_INLINE {
          tile.add_products([&](int i, int64_t k) BRIDGE_INLINE { return rows[top + i].query[k]; },
                            {mine.keys, key_width_ * kPanel, left}, key_width_);
          tile.each([&](const auto& y, int i, int j) BRIDGE_INLINE {
            S::store(scores + (top + i) * score_stride + left + j, y);
          });
        });

    float factors[kBlockRows];
    const float* const tail =
        length < length_ ? mine.tails + length / kPanel * sum_stride : nullptr;
    for (int64_t i = 0; i < block.count; ++i) {
      float* const weights = scores + i * score_stride;
      const float peak = score<kLanes>(rows[i], {0, length}, weights);
      const float total = exponentiate<kLanes>(weights, length, peak);
      if (rounds_weights_) round_weights<kLanes>(weights, length, total);
      factors[i] = rounds_weights_ ? 1 : 1 / total;
    }

    for (int64_t first = 0; first < length; first += kBlockPositions) {
      const int64_t count = std::min(kBlockPositions, length - first);
      for_each_tile<kLanes>(
          block.count, value_width_, [&](auto& tile, int64_t top, int64_t left) BRIDGE_INLINE {
            const float* const weights = scores + top * score_stride + first;
            tile.add_products([&](int i, int64_t k)
                                  BRIDGE_INLINE { return weights[i * score_stride + k]; },
                              {mine.values + first * kPanel, length_ * kPanel, left}, count);
            tile.each([&](auto& y, int i, int j) BRIDGE_INLINE {
              float* const sum = sums + (top + i) * sum_stride + left + j;
              if (first > 0 || tail) y += S::load(first > 0 ? sum : tail + left + j);
              if (first + count < length) return S::store(sum, y);
              S::store(rows[top + i].out + left + j, y * factors[top + i], value_width_ - left - j);
            });
          });
    }
  }

  const bool may_skip_ =
      mask_ && length_ > 2 * kPanel && !rounds_scores_ && !rounds_weights_ && gain_ > 0;
  // An odd number of cache lines keeps the rows of scores from competing for one set of the cache.
  const int64_t score_stride_ = padded(length_) | kPanel, sum_stride_ = padded(value_width_);
  const int64_t key_floats_ = key_width_ * padded(length_), value_floats_ = length_ * sum_stride_;
  const int64_t tail_floats_ = may_skip_ ? ceil_div(length_, kPanel) * sum_stride_ : 0;
  const int64_t thread_floats_ = key_floats_ + value_floats_ + tail_floats_ +
                                 kBlockRows * (score_stride_ + sum_stride_) + spare_floats(length_);
};

// Packing pays only if enough queries share a head.
std::unique_ptr<Kernel> attention(const KernelSpec& spec) {
  const Dims query = spec.operand("query").shape, keys = spec.operand("keys").shape;
  const int64_t rows = query[1] / keys[1] * query[2];
  if (query[2] == 1 || (rows <= kBlockRows && keys[3] >= 64)) return streamed_attention(spec);
  return std::make_unique<PackedAttention>(spec);
}

const bool registered = (register_kernel("attention", attention), true);

}  // namespace
}  // namespace bridge::tiles

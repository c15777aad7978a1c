// Computes softmax(scale * query @ keys + mask) @ values a few queries at a time, so that the
// matrix of scores is never stored.
#include <limits>
#include <utility>

#include "core/kernel.h"
#include "cpu/panels.h"
#include "cpu/parallel.h"

namespace bridge::tiles {
namespace {

constexpr int64_t kQueriesInTask = 4 * kRows;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr int64_t padded(int64_t columns) { return round_up(columns, kPanel); }

// Returns one head's matrix of a `[batch, head, row, column]` operand.
Matrix head_of(const Layout& operand, void* const* operands, int64_t image, int64_t head) {
  const Dims &shape = operand.shape, &strides = operand.strides;
  return {static_cast<float*>(operands[operand.slot]) + image * strides[0] + head * strides[1],
          shape[2], shape[3], strides[2], strides[3]};
}

// Computes `out[i] = factors[i] * rows[i] @ panels` for the first `height` rows.
template <int kLanes>
BRIDGE_INLINE inline void multiply(const float* const* rows, const float* panels, int64_t terms,
                                   int64_t columns, const float* factors, int64_t height,
                                   float* out, int64_t stride) {
  for (int64_t first = 0; first < columns; first += kVectors<kLanes> * kLanes) {
    with_width<kLanes>(columns - first, [&](auto width) BRIDGE_INLINE {
      Tile<kLanes, kRows, width> tile;
      tile.add_products([&](int i, int64_t k) { return rows[i][k]; },
                        {panels, terms * kPanel, first}, terms);
      tile.each([&](const auto& y, int i, int j) BRIDGE_INLINE {
        if (i < height)
          tile.store(out + i * stride + first + j, y * factors[i], columns - first - j);
      });
    });
  }
}

// Replaces a row by `exp(row - max(row))`, and returns its sum. The row is padded with -inf.
// As in bridge/ir/fused/softmax.py the exponent has a floor, so a wholly masked row is uniform.
template <int kLanes>
BRIDGE_INLINE inline float exponentiate(float* row, int64_t length) {
  using S = Simd<kLanes>;
  constexpr float kFloor = -64;
  typename S::Floats sums{}, largest = sums + std::numeric_limits<float>::lowest();
  for (int64_t j = 0; j < length; j += kLanes) {
    const auto x = S::load(row + j);
    largest = x > largest ? x : largest;
  }
  const float peak =
      S::across_lanes(largest, [](auto& a, const auto& b) BRIDGE_INLINE { a = b > a ? b : a; });
  for (int64_t j = 0; j < length; j += kLanes) {
    const auto weights = S::exp(S::load(row + j) - peak, kFloor);
    S::store(row + j, weights);
    sums += j + kLanes <= length ? weights : S::load(row + j, length - j);
  }
  return S::across_lanes(sums, [](auto& a, const auto& b) BRIDGE_INLINE { a += b; });
}

struct Queries {
  const Matrix &query, &out;
  const std::optional<Matrix>& mask;
  const float *keys, *values;  // in panels
  float* scores;
  float scale;
  int64_t length, begin, end;

  template <int kLanes>
  BRIDGE_INLINE void run() const {
    const int64_t stride = padded(length);
    for (int64_t top = begin; top < end; top += kRows) {
      const int64_t height = std::min<int64_t>(kRows, end - top);
      const float *queries[kRows], *weights[kRows];
      float factors[kRows];
      for (int64_t i = 0; i < kRows; ++i) {  // spare rows repeat the last
        queries[i] = query.at(top + std::min(i, height - 1), 0);
        weights[i] = scores + std::min(i, height - 1) * stride;
        factors[i] = scale;
      }
      multiply<kLanes>(queries, keys, query.columns, stride, factors, height, scores, stride);
      for (int64_t i = 0; i < height; ++i) {
        float* row = scores + i * stride;
        if (mask) {
          const float* terms = mask->at(top + i, 0);
          for (int64_t j = 0; j < length; ++j) row[j] += terms[j * mask->across];
        }
        std::fill(row + length, row + stride, -kInfinity);
        factors[i] = 1 / exponentiate<kLanes>(row, length);
      }
      multiply<kLanes>(weights, values, length, out.columns, factors, height, out.at(top, 0),
                       out.down);
    }
  }
};

class Attention : public Kernel {
 public:
  explicit Attention(const KernelSpec& spec)
      : query_(spec.operand("query")),
        keys_(spec.operand("keys")),
        values_(spec.operand("values")),
        out_(spec.operand("out")),
        mask_(spec.optional_operand("mask")),
        scale_(spec.setting<double>("scale")),
        length_(keys_.shape[3]),
        key_floats_(keys_.shape[2] * padded(length_)),
        value_floats_(length_ * padded(values_.shape[3])),
        thread_floats_(key_floats_ + value_floats_ + kRows * padded(length_)) {}

  size_t scratch_bytes() const override { return threads_ * thread_floats_ * sizeof(float); }

  void run(void* const* operands, std::byte* scratch) override {
    const int64_t heads = out_.shape[1], queries = out_.shape[2];
    const int64_t parts = ceil_div(queries, kQueriesInTask);
    share_tasks(out_.shape[0] * heads * parts, product(out_.shape) * length_, [&](Tasks& tasks) {
      float* keys = reinterpret_cast<float*>(scratch) + tasks.thread() * thread_floats_;
      float *values = keys + key_floats_, *scores = values + value_floats_;
      for (int64_t task, packed = -1; tasks.take(task);) {
        const int64_t top = task % parts * kQueriesInTask;
        const auto of = [&](const Layout& operand) {
          return head_of(operand, operands, task / parts / heads, task / parts % heads);
        };
        const bool is_new_head = std::exchange(packed, task / parts) != task / parts;
        const auto mask = mask_ ? std::optional(of(*mask_)) : std::nullopt;
        vectorised([&](auto lanes) BRIDGE_INLINE {
          if (is_new_head) pack<lanes>(of(keys_), keys), pack<lanes>(of(values_), values);
          Queries{of(query_), of(out_), mask,    keys, values,
                  scores,     scale_,   length_, top,  std::min(top + kQueriesInTask, queries)}
              .run<lanes>();
        });
      }
    });
  }

 private:
  const Layout query_, keys_, values_, out_;
  const std::optional<Layout> mask_;
  const float scale_;
  const int64_t length_, key_floats_, value_floats_, thread_floats_;
  const int threads_ = omp_get_max_threads();
};

const Registered<Attention> attention("attention");

}  // namespace
}  // namespace bridge::tiles

// Computes attention for a few queries, as in decoding. It reads the keys and values once, where
// they lie, and splits their positions among the threads, so that even a single head keeps all
// busy.
#include "cpu/attention.h"

namespace bridge::tiles {
namespace {

constexpr int64_t kChunk = 64;  // positions in a task, which stay in the L1 cache for all its rows
constexpr int64_t kRowsInProduct = 24;
constexpr int kRowsAtOnce = 3;

// Returns a vector whose lane `i` is the sum of `vectors[i]`.
template <int kLanes>
BRIDGE_INLINE inline auto sums_of(typename Simd<kLanes>::Floats (&vectors)[kLanes]) {
  const auto lanes = lane_numbers<kLanes>();
  BRIDGE_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    const auto own =
        lanes + (lanes & half) * (kLanes / half);  // from the second, in the upper half
    BRIDGE_UNROLL for (int i = 0; i < half; ++i) {
      const auto a = vectors[i], b = vectors[i + half];
      vectors[i] = __builtin_shuffle(a, b, own) +
                   __builtin_shuffle(__builtin_shuffle(b, a, own), lanes ^ half);
    }
  }
  return vectors[0];
}

// Prefetches a range of memory in order, at the pace of the arithmetic that comes before its use.
class Prefetcher {
 public:
  Prefetcher(const void* first, int64_t bytes, int64_t products)
      : first_(static_cast<const char*>(first)), rate_(ceil_div(bytes << kFraction, products)) {}

  BRIDGE_INLINE void step(int products) {
    for (due_ += products * rate_; done_ < due_ >> kFraction; done_ += kCacheLine)
      __builtin_prefetch(first_ + done_, 0, 2);
  }

 private:
  static constexpr int kFraction = 16, kCacheLine = 64;  // the rate is in fixed point
  const char* first_;
  int64_t rate_, due_ = 0, done_ = 0;
};

// Multiplies a few rows by a matrix that is not packed.
struct Product {
  const float* const* left;
  int64_t height;
  Matrix right;
  float* out;
  int64_t stride;
  mutable Prefetcher ahead;

  template <int kLanes>
  BRIDGE_INLINE void run() const {
    if (right.across != 1) return by_columns<kLanes>();
    int64_t top = 0;
    for (; top + kRowsAtOnce <= height; top += kRowsAtOnce) by_rows<kLanes, kRowsAtOnce>(top);
    if (height - top == 2) by_rows<kLanes, 2>(top);
    if (height - top == 1) by_rows<kLanes, 1>(top);
  }

  // Takes dot products with a vector's worth of contiguous columns at a time.
  template <int kLanes>
  BRIDGE_INLINE void by_columns() const {
    using S = Simd<kLanes>;
    for (int64_t first = 0; first < right.columns; first += kLanes) {
      const float* columns[kLanes];
      BRIDGE_UNROLL for (int j = 0; j < kLanes; ++j) columns[j] =
          right.at(0, std::min(first + j, right.columns - 1));
      for (int64_t i = 0; i < height; ++i) {
        Tile<kLanes, 1, kLanes> tile;
        auto& dots = tile.sums[0];
        const auto add = [&](int64_t k, int64_t count) BRIDGE_INLINE {
          ahead.step(kLanes * kLanes);
          const auto x = S::load(left[i] + k, count);
          BRIDGE_UNROLL for (int j = 0; j < kLanes; ++j) dots[j] +=
              x * S::load(columns[j] + k, count);
        };
        int64_t k = 0;
        for (; k + kLanes <= right.rows; k += kLanes) add(k, kLanes);
        if (k < right.rows) add(k, right.rows - k);
        S::store(out + i * stride + first, sums_of<kLanes>(dots), right.columns - first);
      }
    }
  }

  // Adds up multiples of contiguous rows.
  template <int kLanes, int kHeight>
  BRIDGE_INLINE void by_rows(int64_t top) const {
    const auto band = [&](auto width, int64_t first, int64_t in_last) BRIDGE_INLINE {
      using S = Simd<kLanes>;
      constexpr int kWidth = width;
      Tile<kLanes, kHeight, kWidth> tile;
      auto& sums = tile.sums;
      for (int64_t k = 0; k < right.rows; ++k) {
        ahead.step(kHeight * kWidth * kLanes);
        BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) {
          const auto x = S::load(right.data + k * right.down + first + j * kLanes, in_last);
          BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) sums[i][j] += left[top + i][k] * x;
        }
      }
      BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) {
        BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j)
            S::store(out + (top + i) * stride + first + j * kLanes, sums[i][j], in_last);
      }
    };
    int64_t first = 0;
    for (; first + 4 * kLanes <= right.columns; first += 4 * kLanes)
      band(Constant<4>(), first, kLanes);
    for (; first < right.columns; first += kLanes)
      band(Constant<1>(), first, right.columns - first);
  }
};

// Runs a product, and returns its prefetcher as that leaves it. One copy of the code serves all
// calls.
__attribute__((noinline)) Prefetcher run_product(const Product& product) {
  Prefetcher after = product.ahead;
  vectorised([&](auto lanes) BRIDGE_INLINE {
    const Product own = product;  // which the compiler keeps in registers
    own.run<lanes>();
    after = own.ahead;
  });
  return after;
}

// Multiplies the rows `left(i)` by `right`.
template <typename Left>
void multiply(const Left& left, int64_t rows, Matrix right, float* out, int64_t stride,
              Prefetcher ahead) {
  for (int64_t top = 0; top < rows; top += kRowsInProduct) {
    const float* some[kRowsInProduct];
    const int64_t height = std::min(kRowsInProduct, rows - top);
    for (int64_t i = 0; i < height; ++i) some[i] = left(top + i);
    ahead = run_product({some, height, right, out + top * stride, stride, ahead});
  }
}

// It takes all scores first and all weights next, so that each is relative to its row's true peak.
// A chunk mostly falls to the same thread both times, and so little passes between their caches.
class StreamedAttention : public Attention {
 public:
  explicit StreamedAttention(const KernelSpec& spec) : Attention(spec) {}

  size_t scratch_bytes() const override {
    return (tasks_ * task_floats_ + threads_ * spare_floats(kChunk)) * sizeof(float);
  }
  std::string implementation() const override { return "streamed"; }

  void run(void* const* operands, std::byte* scratch) override {
    float* const memory = reinterpret_cast<float*>(scratch);
    for_each_chunk(operands, memory, [&](auto lanes, const Chunk& chunk) BRIDGE_INLINE {
      take_scores<lanes>(chunk);
    });
    for (int64_t i = 0; i < groups_ * rows_; ++i) {
      peaks_[i] = -kInfinity;
      for (int64_t c = 0; c < chunks_; ++c)
        peaks_[i] = std::max(peaks_[i], *statistic(memory, i, c));
    }
    if (rounds_weights_) {
      for_each_chunk(operands, memory, [&](auto lanes, const Chunk& chunk) BRIDGE_INLINE {
        take_weights<lanes>(chunk);
      });
      for (int64_t i = 0; i < groups_ * rows_; ++i) totals_[i] = total(memory, i);
    }
    for_each_chunk(operands, memory, [&](auto lanes, const Chunk& chunk) BRIDGE_INLINE {
      weigh_values<lanes>(chunk);
    });
    parallel_for(groups_ * rows_, tasks_ * rows_ * value_width_, [&](int64_t begin, int64_t end) {
      vectorised([&](auto lanes) BRIDGE_INLINE {
        for (int64_t i = begin; i < end; ++i) add_up<lanes>(operands, memory, i);
      });
    });
  }

 private:
  // A chunk is some positions of one group. For each row it has a statistic (its largest score, and
  // later the sum of its weights), its scores, and its part of the result.
  struct Chunk {
    Group group;
    Range positions;
    int64_t first_row;  // among those of all groups
    float *statistics, *scores, *parts, *spare;
  };

  // Calls `body(lanes, chunk)`. The heads at some positions follow one another, as a cache usually
  // keeps them side by side.
  template <typename Body>
  void for_each_chunk(void* const* operands, float* memory, const Body& body) const {
    share_tasks(tasks_, product(out_.shape) * length_, [&](Tasks& tasks) {
      float* const spare = memory + tasks_ * task_floats_ + tasks.thread() * spare_floats(kChunk);
      for (int64_t task; tasks.take(task);) {
        const int64_t number = task / heads_ / chunks_ * heads_ + task % heads_;
        const int64_t first = task / heads_ % chunks_ * kChunk;
        float* const own = memory + task * task_floats_;
        const Chunk chunk{group(operands, number),
                          {first, std::min(kChunk, length_ - first)},
                          number * rows_,
                          own,
                          own + padded(rows_),
                          own + first_part_,
                          spare};
        vectorised([&](auto lanes) BRIDGE_INLINE { body(lanes, chunk); });
      }
    });
  }

  template <int kLanes>
  BRIDGE_INLINE void take_scores(const Chunk& chunk) const {
    multiply([&](int64_t i) { return row(chunk.group, i).query; }, rows_,
             keys<kLanes>(chunk.group, chunk.positions, chunk.spare), chunk.scores, kChunk,
             upcoming(keys_, 3, chunk.group, chunk.positions));
    for (int64_t i = 0; i < rows_; ++i)
      chunk.statistics[i] =
          score<kLanes>(row(chunk.group, i), chunk.positions, chunk.scores + i * kChunk);
  }

  template <int kLanes>
  BRIDGE_INLINE void take_weights(const Chunk& chunk) const {
    for (int64_t i = 0; i < rows_; ++i)
      chunk.statistics[i] = exponentiate<kLanes>(chunk.scores + i * kChunk, chunk.positions.count,
                                                 peaks_[chunk.first_row + i]);
  }

  template <int kLanes>
  BRIDGE_INLINE void weigh_values(const Chunk& chunk) const {
    if (rounds_weights_) {
      for (int64_t i = 0; i < rows_; ++i)
        round_weights<kLanes>(chunk.scores + i * kChunk, chunk.positions.count,
                              totals_[chunk.first_row + i]);
    } else {
      take_weights<kLanes>(chunk);
    }
    multiply([&](int64_t i) { return chunk.scores + i * kChunk; }, rows_,
             values<kLanes>(chunk.group, chunk.positions, chunk.spare), chunk.parts, part_stride_,
             upcoming(values_, 2, chunk.group, chunk.positions));
  }

  // Sums a row's parts in the order of their chunks, so the result is the same for any threads.
  template <int kLanes>
  BRIDGE_INLINE void add_up(void* const* operands, float* memory, int64_t i) const {
    using S = Simd<kLanes>;
    const float* const parts =
        statistic(memory, i - i % rows_, 0) + first_part_ + i % rows_ * part_stride_;
    const float factor = rounds_weights_ ? 1 : 1 / total(memory, i);
    float* const out = row(group(operands, i / rows_), i % rows_).out;
    for (int64_t j = 0; j < value_width_; j += kLanes) {
      typename S::Floats sum{};
      for (int64_t c = 0; c < chunks_; ++c) sum += S::load(parts + c * heads_ * task_floats_ + j);
      S::store(out + j, sum * factor, value_width_ - j);
    }
  }

  float* statistic(float* memory, int64_t i, int64_t chunk) const {
    const int64_t number = i / rows_;
    return memory +
           ((number / heads_ * chunks_ + chunk) * heads_ + number % heads_) * task_floats_ +
           i % rows_;
  }

  float total(float* memory, int64_t i) const {
    float sum = 0;
    for (int64_t c = 0; c < chunks_; ++c) sum += *statistic(memory, i, c);
    return sum;
  }

  // Returns a task's share of the next chunk. Where heads lie side by side, each takes a contiguous
  // part of them all, as memory is slow to give one head's scattered rows.
  Prefetcher upcoming(const Layout& x, int axis, const Group& group, Range positions) const {
    const int64_t width = x.shape[5 - axis], first = positions.first + kChunk;
    const int64_t count = std::clamp<int64_t>(length_ - first, 0, kChunk) * width;
    const bool side_by_side = x.strides[axis] == heads_ * width;
    const int64_t offset = group.sequence * x.strides[0] + first * x.strides[axis] +
                           group.head * (side_by_side ? count : x.strides[1]);
    const int64_t size = side_by_side || x.strides[axis] == width ? size_of(x.dtype) : 0;
    return {static_cast<char*>(group.operands[x.slot]) + offset * size, count * size,
            rows_ * positions.count * width};
  }

  const int64_t chunks_ = ceil_div(length_, kChunk), tasks_ = groups_ * chunks_;
  const int64_t part_stride_ = padded(value_width_), first_part_ = padded(rows_) + rows_ * kChunk;
  const int64_t task_floats_ = first_part_ + rows_ * part_stride_;
  std::vector<float> peaks_ = std::vector<float>(groups_ * rows_), totals_ = peaks_;
};

}  // namespace

std::unique_ptr<Kernel> streamed_attention(const KernelSpec& spec) {
  return std::make_unique<StreamedAttention>(spec);
}

}  // namespace bridge::tiles

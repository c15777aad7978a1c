// Multiplies float32 matrices by bfloat16 or float16 ones that are not constant, such as weights in
// training. It widens one block of those at a time, into panels that stay in the cache.
#include "cpu/formats.h"
#include "cpu/panels.h"
#include "cpu/parallel.h"
#include "cpu/stack.h"

namespace bridge::tiles {
namespace {

// Loads up to a vector of elements, and zeros for the rest.
template <typename Half, int kLanes>
BRIDGE_INLINE inline auto load_halves(const uint16_t* from, int64_t count) {
  if (count >= kLanes)
    return Half::template load<kLanes>(reinterpret_cast<const std::byte*>(from), 0);
  std::byte padded[kLanes * sizeof *from] = {};
  if (count > 0) std::memcpy(padded, from, count * sizeof *from);
  return Half::template load<kLanes>(padded, 0);
}

template <typename Half>
class HalfMatmul : public Kernel {
 public:
  explicit HalfMatmul(const KernelSpec& spec)
      : a_(spec.operand("a"), spec.operand("out").shape),
        b_(spec.operand("b"), spec.operand("out").shape),
        out_(spec.operand("out"), spec.operand("out").shape),
        is_row_major_(b_.across == 1 || b_.columns == 1),
        // With few rows the time goes to reading `b`, so a block is long in the order of memory.
        depth_(std::min(b_.rows, is_row_major_ && a_.rows <= kRows ? kShallow : kDeep)),
        blocks_(Split::at_most(kRowsInBlock, a_.rows, kRows)),
        parts_(Split::at_most(kFloatsInBlock / depth_ / kPanel * kPanel, b_.columns, kPanel)
                   .shared_by(ceil_div(threads_, out_.count * blocks_.parts))) {}

  size_t scratch_bytes() const override { return threads_ * thread_floats() * sizeof(float); }

  void run(void* const* operands, std::byte* scratch) override {
    const int64_t each = blocks_.parts * parts_.parts;
    const int64_t work = out_.count * (1 + a_.rows / 4) * b_.rows * b_.columns;
    share_tasks(out_.count * each, work, [&](Tasks& tasks) {
      float* const panels = reinterpret_cast<float*>(scratch) + tasks.thread() * thread_floats();
      vectorised([&](auto lanes) BRIDGE_INLINE {
        for (int64_t task; tasks.take(task);) {
          const int64_t n = task / each;
          const Range rows = blocks_[task % each / parts_.parts],
                      part = parts_[task % parts_.parts];
          multiply<lanes>(at<float>(operands, a_, n, rows.first, 0),
                          at<uint16_t>(operands, b_, n, 0, part.first),
                          at<float>(operands, out_, n, rows.first, part.first), rows.count,
                          part.count, panels);
        }
      });
    });
  }

 private:
  static constexpr int64_t kFloatsInBlock = 1 << 15, kShallow = 32, kDeep = 256;
  static constexpr int64_t kRowsInBlock = 40 * kRows;

  template <typename T>
  static T* at(void* const* operands, const Stack& stack, int64_t n, int64_t row, int64_t column) {
    T* const matrix = static_cast<T*>(operands[stack.slot]) + stack.offset(n);
    return matrix + row * stack.down + column * stack.across;
  }

  int64_t thread_floats() const { return depth_ * parts_.longest(); }

  template <int kLanes>
  BRIDGE_INLINE void multiply(const float* a, const uint16_t* b, float* out, int64_t rows,
                              int64_t columns, float* panels) const {
    const int64_t a_down = a_.down, out_down = out_.down;
    for (int64_t first = 0; first < b_.rows; first += depth_) {
      const int64_t terms = std::min(depth_, b_.rows - first);
      is_row_major_ ? pack_rows<kLanes>(b + first * b_.down, terms, columns, panels)
                    : pack_columns<kLanes>(b + first, terms, columns, panels);
      for_each_tile<kLanes>(
          rows, columns, [&](auto& tile, int64_t row, int64_t column) BRIDGE_INLINE {
            const float* const left = a + row * a_down + first;
            tile.add_products([&](int i, int64_t k) BRIDGE_INLINE { return left[i * a_down + k]; },
                              {panels, terms * kPanel, column}, terms);
            tile.each([&](auto& sum, int i, int j) BRIDGE_INLINE {
              float* const to = out + (row + i) * out_down + column + j;
              if (first > 0) sum += tile.load(to, columns - column - j);
              tile.store(to, sum, columns - column - j);
            });
          });
    }
  }

  template <int kLanes>
  BRIDGE_INLINE void pack_rows(const uint16_t* b, int64_t terms, int64_t columns,
                               float* panels) const {
    constexpr int64_t kHalvesInLine = 32;
    const int64_t down = b_.down;
    for (int64_t column = 0; column < columns; column += kPanel) {
      for (int64_t k = 0; k < terms; ++k) {
        const uint16_t* const from = b + k * down + column;
        __builtin_prefetch(from + 2 * kHalvesInLine, 0, 2);
        BRIDGE_UNROLL for (int j = 0; j < kPanel; j += kLanes) {
          Simd<kLanes>::store(panels + column * terms + k * kPanel + j,
                              load_halves<Half, kLanes>(from + j, columns - column - j));
        }
      }
    }
  }

  template <int kLanes>
  BRIDGE_INLINE void pack_columns(const uint16_t* b, int64_t terms, int64_t columns,
                                  float* panels) const {
    const int64_t across = b_.across;
    for (int64_t column = 0; column < columns; column += kLanes) {
      for (int64_t k = 0; k < terms; k += kLanes) {
        typename Simd<kLanes>::Floats square[kLanes];
        BRIDGE_UNROLL for (int j = 0; j < kLanes; ++j) {
          const int64_t existing = std::min(column + j, columns - 1);
          square[j] = load_halves<Half, kLanes>(b + existing * across + k, terms - k);
        }
        Simd<kLanes>::transpose(square);
        BRIDGE_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (k + i < terms)
            Simd<kLanes>::store(panels + in_panels(k + i, column, terms), square[i]);
        }
      }
    }
  }

  const int threads_ = omp_get_max_threads();
  const Stack a_, b_, out_;
  const bool is_row_major_;
  const int64_t depth_;         // the terms in a block
  const Split blocks_, parts_;  // of the result's rows, and of its columns
};

std::unique_ptr<Kernel> make_half_matmul(const KernelSpec& spec) {
  if (spec.operand("b").dtype == DType::kFloat16)
    return std::make_unique<HalfMatmul<Float16>>(spec);
  return std::make_unique<HalfMatmul<BFloat16>>(spec);
}

const bool registered = (register_kernel("half_matmul", make_half_matmul), true);

}  // namespace
}  // namespace bridge::tiles

#include "cpu/few_rows.h"

#include <utility>

#include "cpu/epilogue.h"
#include "cpu/parallel.h"

namespace bridge::tiles {
namespace {

bool is_contiguous(const Layout& matrix, int axis) {
  return matrix.strides[axis] == 1 || matrix.shape[axis] == 1;
}

// A task has all the rows of the result, and a part of its columns.
class FewRows : public Kernel {
 protected:
  FewRows(const KernelSpec& spec, int64_t widest, int64_t unit)
      : a_(spec.operand("a")),
        b_(spec.operand("b")),
        rows_(a_.shape[0]),
        terms_(a_.shape[1]),
        parts_(Split::at_most(widest, b_.shape[1], unit).shared_by(threads_)),
        epilogue_(spec) {}

  // Calls `compute(lanes, part, a, b, thread)`, where `b` starts at the part's first column.
  template <typename Compute>
  void for_each_part(void* const* operands, const Compute& compute) const {
    const auto* a = static_cast<const float*>(operands[a_.slot]);
    const auto* b = static_cast<const float*>(operands[b_.slot]);
    share_tasks(parts_.parts, (1 + rows_ / 2) * product(b_.shape), [&](Tasks& tasks) {
      vectorised([&](auto lanes) BRIDGE_INLINE {
        for (int64_t task; tasks.take(task);) {
          const Range part = parts_[task];
          compute(lanes, part, a, b + part.first * b_.strides[1], tasks.thread());
        }
      });
    });
  }

  const int threads_ = omp_get_max_threads();
  const Layout a_, b_;
  const int64_t rows_, terms_;
  const Split parts_;
  const Epilogue epilogue_;
};

// The matrix lies by rows. A band of them at a time is added to sums that stay in the cache.
class InBands : public FewRows {
 public:
  static bool suits(const Layout& a, const Layout& b) {
    return is_contiguous(b, 1) && a.shape[0] <= (native_lanes() == 16 ? kMaxRows : kMaxRows / 4);
  }

  explicit InBands(const KernelSpec& spec) : FewRows(spec, kFloatsInPage, kColumns) {}

  std::string implementation() const override { return "few_rows:bands"; }
  size_t scratch_bytes() const override { return threads_ * thread_floats() * sizeof(float); }

  void run(void* const* operands, std::byte* scratch) override {
    for_each_part(operands, [&](auto lanes, Range part, const float* a, const float* b,
                                int thread) BRIDGE_INLINE {
      for (int64_t first = 0; first < terms_; first += kBand) {
        const Range band{first, std::min(kBand, terms_ - first)};
        float* next = reinterpret_cast<float*>(scratch) + thread * thread_floats();
        for_each_tile<lanes>(
            rows_, part.count, [&](auto& tile, int64_t row, int64_t column) BRIDGE_INLINE {
              add_band(tile, a + row * a_.strides[0], b + column, band, part.count - column);
              float* const kept = std::exchange(next, next + sizeof tile.sums / sizeof(float));
              if (first > 0) add_kept(tile, kept);
              if (first + kBand < terms_) return keep(tile, kept);
              epilogue_.store(tile, operands, row, part.first + column);
            });
      }
    });
  }

 private:
  static constexpr int64_t kMaxRows = 48, kFloatsInPage = 1024;
  static constexpr int64_t kBand = 32;  // the hardware fetches ahead in this many pages at once

  int64_t thread_floats() const { return rows_ * parts_.longest(); }

  template <int kLanes, int kHeight, int kWidth>
  BRIDGE_INLINE void add_band(Tile<kLanes, kHeight, kWidth>& tile, const float* a, const float* b,
                              Range band, int64_t columns) const {
    const int64_t down = a_.strides[0], across = a_.strides[1], stride = b_.strides[0];
    const auto add = [&](int64_t in_last_vector) BRIDGE_INLINE {
      for (int64_t k = band.first; k < band.first + band.count; ++k) {
        typename Simd<kLanes>::Floats right[kWidth];
        BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) {
          right[j] =
              tile.load(b + k * stride + j * kLanes, j < kWidth - 1 ? kLanes : in_last_vector);
        }
        BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) {
          const float factor = a[i * down + k * across];
          BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) tile.sums[i][j] += factor * right[j];
        }
      }
    };
    columns >= kWidth* kLanes ? add(kLanes) : add(columns - (kWidth - 1) * kLanes);
  }

  template <int kLanes, int kHeight, int kWidth>
  BRIDGE_INLINE static void keep(Tile<kLanes, kHeight, kWidth>& tile, float* kept) {
    tile.each([&](auto& sum, int i, int j)
                  BRIDGE_INLINE { tile.store(kept + i * kWidth * kLanes + j, sum); });
  }

  template <int kLanes, int kHeight, int kWidth>
  BRIDGE_INLINE static void add_kept(Tile<kLanes, kHeight, kWidth>& tile, const float* kept) {
    tile.each([&](auto& sum, int i, int j)
                  BRIDGE_INLINE { sum += tile.load(kept + i * kWidth * kLanes + j); });
  }
};

// The matrix lies by columns, so each result is the dot product of two runs of memory.
class InDots : public FewRows {
 public:
  // With fewer terms, adding up the lanes of each result takes too large a share.
  static bool suits(const Layout& a, const Layout& b) {
    return is_contiguous(a, 1) && is_contiguous(b, 0) && a.shape[1] >= 256 &&
           a.shape[0] <= (native_lanes() == 16 ? kMaxRows : kMaxRows / 2);
  }

  explicit InDots(const KernelSpec& spec) : FewRows(spec, kColumns, kPanel) {}

  std::string implementation() const override { return "few_rows:dots"; }

  void run(void* const* operands, std::byte*) override {
    for_each_part(
        operands, [&](auto lanes, Range part, const float* a, const float* b, int) BRIDGE_INLINE {
          float dots[kMaxRows][kColumns] = {};
          for_each_tile<lanes>(  // here a whole vector of a tile stands for one column
              rows_, part.count * lanes, [&](auto& tile, int64_t row, int64_t lane) BRIDGE_INLINE {
                add_terms(tile, a + row * a_.strides[0], b + lane / lanes * b_.strides[1]);
                tile.each([&](auto& sum, int i, int j) BRIDGE_INLINE {
                  dots[row + i][(lane + j) / lanes] =
                      tile.across_lanes(sum, [](auto& x, const auto& y) BRIDGE_INLINE { x += y; });
                });
              });
          for (int64_t row = 0; row < rows_; ++row) {
            for (int64_t column = 0; column < part.count; column += lanes) {
              Tile<lanes, 1, 1> tile;
              tile.sums[0][0] = tile.load(&dots[row][column]);
              epilogue_.store(tile, operands, row, part.first + column);
            }
          }
        });
  }

 private:
  static constexpr int64_t kMaxRows = 24;

  template <int kLanes, int kHeight, int kWidth>
  BRIDGE_INLINE void add_terms(Tile<kLanes, kHeight, kWidth>& tile, const float* a,
                               const float* b) const {
    const int64_t down = a_.strides[0], across = b_.strides[1];
    const auto add = [&](int64_t k, int64_t count) BRIDGE_INLINE {
      typename Simd<kLanes>::Floats right[kWidth];
      BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) {
        right[j] = tile.load(b + j * across + k, count);
        __builtin_prefetch(b + (j + kWidth) * across + k, 0, 2);  // for the next tile
      }
      BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) {
        const auto left = tile.load(a + i * down + k, count);
        BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) tile.sums[i][j] += left * right[j];
      }
    };
    const int64_t whole = terms_ / kLanes * kLanes;
    for (int64_t k = 0; k < whole; k += kLanes) add(k, kLanes);
    if (whole < terms_) add(whole, terms_ - whole);
  }
};

}  // namespace

std::unique_ptr<Kernel> product_of_few_rows(const KernelSpec& spec) {
  const Layout a = spec.operand("a"), b = spec.operand("b"), out = spec.operand("out");
  if (out.shape.size() != 2 || b.constant) return nullptr;  // a constant is packed only once
  if (a.dtype != DType::kFloat32 || b.dtype != DType::kFloat32) return nullptr;
  const auto bias = spec.optional_operand("bias");
  const bool has_gaps = out.shape[0] > 1 && out.strides[0] != out.shape[1];
  if (has_gaps || !is_contiguous(out, 1) || (bias && !is_contiguous(*bias, 0))) return nullptr;
  if (InDots::suits(a, b)) return std::make_unique<InDots>(spec);
  if (InBands::suits(a, b)) return std::make_unique<InBands>(spec);
  return nullptr;
}

}  // namespace bridge::tiles

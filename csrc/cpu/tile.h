// Defines the register tile and the GEMM micro-kernel, for kernels that take any size at run time.
#pragma once

#include <algorithm>

#include "cpu/simd.h"

namespace bridge::tiles {

// The right operand of a product is packed in panels of this many columns: [panel][term][column]. A
// term is an index along the reduction axis.
inline constexpr int64_t kPanel = 16;

constexpr size_t in_panels(size_t term, size_t column, size_t terms) {
  return (column / kPanel * terms + term) * kPanel + column % kPanel;
}

// The largest tile has as many rows and vectors as the registers hold.
inline constexpr int kRows = 6;
template <int kLanes>
inline constexpr int kVectors = kLanes == 16 ? 4 : 2;
inline constexpr int64_t kColumns = 4 * kPanel;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Range {
  int64_t first, count;
};

// Divides [0, total) into `parts` of nearly equal length, each starting at a multiple of `unit`.
struct Split {
  // Returns the split with the fewest parts no longer than `longest`, which is a
  // multiple of `unit`.
  static Split at_most(int64_t longest, int64_t total, int64_t unit) {
    return {total, unit, ceil_div(total, longest)};
  }

  // Rounds the number of parts up to a multiple of `threads`, if there are that many units.
  Split shared_by(int64_t threads) const {
    return {total, unit, std::min(round_up(parts, threads), ceil_div(total, unit))};
  }

  Range operator[](int64_t part) const {
    const int64_t units = ceil_div(total, unit), first = units * part / parts * unit;
    return {first, std::min(total, units * (part + 1) / parts * unit) - first};
  }

  int64_t longest() const { return ceil_div(ceil_div(total, unit), parts) * unit; }

  int64_t total, unit, parts;
};

// Prefetches the next weights into the L2 cache, evenly over the `steps` that use the current ones.
class Lookahead {
 public:
  Lookahead(const float* upcoming, int64_t floats, int64_t steps)
      : address_(reinterpret_cast<uintptr_t>(upcoming)),
        stride_(std::min<int64_t>(ceil_div(floats * sizeof(float), steps), kCacheLine)) {}

  BRIDGE_INLINE void step() {
    __builtin_prefetch(reinterpret_cast<const void*>(address_ += stride_), 0, 2);
  }

 private:
  static constexpr int kCacheLine = 64;
  uintptr_t address_, stride_;
};

// Refers to a packed right operand, from its column `first` on.
struct Panels {
  const float* data;
  int64_t panel_size, first;
};

template <int kLanes, int kHeight, int kWidth>
struct Tile : Simd<kLanes> {
  using Floats = typename Simd<kLanes>::Floats;

  BRIDGE_INLINE Tile() {
    each([](Floats& sum, int, int) BRIDGE_INLINE { sum = Floats{}; });
  }

  // Adds `left(i, k) * right[k][j]` for `terms` values of k. This is the micro-kernel. A lookahead
  // advances once for each k.
  template <typename Left, typename... Ahead>
  BRIDGE_INLINE void add_products(const Left& left, const Panels& right, int64_t terms,
                                  Ahead&... ahead) {
    const float* columns[kWidth];
    BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) {
      const size_t column = right.first + j * kLanes;
      columns[j] = right.data + column / kPanel * right.panel_size + column % kPanel;
    }
    for (int64_t k = 0; k < terms; ++k) {
      (ahead.step(), ...);
      add_outer([&](int i) BRIDGE_INLINE { return left(i, k); },
                [&](int j) BRIDGE_INLINE { return columns[j] + k * kPanel; });
    }
  }

  // Adds the outer product of the scalars `left(i)` and the vectors at `right(j)`. The last vector
  // has `in_last` elements.
  template <typename Left, typename Right>
  BRIDGE_INLINE void add_outer(const Left& left, const Right& right, int64_t in_last = kLanes) {
    Floats row[kWidth];
    BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) {
      row[j] = this->load(right(j), j < kWidth - 1 ? kLanes : in_last);
    }
    BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) {
      const float factor = left(i);
      BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) sums[i][j] += factor * row[j];
    }
  }

  // Calls `visit(sum, row, column)` for each vector of the tile.
  template <typename Visit>
  BRIDGE_INLINE void each(const Visit& visit) {
    BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) {
      BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) visit(sums[i][j], i, j * kLanes);
    }
  }

  Floats sums[kHeight][kWidth];
};

// Calls `body(width)` with the fewest vectors that cover `columns`, or the most that fit.
template <int kLanes, int kWidth = kVectors<kLanes>, typename Body>
BRIDGE_INLINE inline void with_width(int64_t columns, const Body& body) {
  if constexpr (kWidth > 1) {
    if (columns <= (kWidth - 1) * kLanes) return with_width<kLanes, kWidth - 1>(columns, body);
  }
  body(Constant<kWidth>());
}

// Calls `body(tile, row, column)` with zeroed tiles that cover the rows exactly, and the columns in
// whole vectors. It uses a few tiles that are one row short to avoid slow single-row tiles.
template <int kLanes, typename Body>
BRIDGE_INLINE inline void for_each_tile(int64_t rows, int64_t columns, const Body& body) {
  for (int64_t column = 0; column < columns; column += kVectors<kLanes> * kLanes) {
    with_width<kLanes>(columns - column, [&](auto width) BRIDGE_INLINE {
      int64_t row = 0;
      const auto next = [&](auto height) BRIDGE_INLINE {
        Tile<kLanes, height, width> tile;
        body(tile, row, column);
        row += height;
      };
      while ((rows - row) % kRows && rows - row >= kRows - 1) next(Constant<kRows - 1>());
      while (rows - row >= kRows) next(Constant<kRows>());
      while (row < rows) next(Constant<1>());
    });
  }
}

// Returns how many tiles cover that many rows and columns.
template <int kLanes>
constexpr int64_t tiles_in(int64_t rows, int64_t columns) {
  return ceil_div(rows, kRows) * ceil_div(columns, kVectors<kLanes> * kLanes);
}

}  // namespace bridge::tiles

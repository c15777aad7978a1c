// Packs the right operand of a product into panels, in the layout that `Tile::add_products` reads.
#pragma once

#include "cpu/tile.h"

namespace bridge::tiles {

struct Matrix {
  BRIDGE_INLINE float* at(int64_t row, int64_t column) const {
    return data + row * down + column * across;
  }

  float* data;
  int64_t rows, columns, down, across;
};

// Packs the matrix, and pads the last panel with zeros.
template <int kLanes>
BRIDGE_INLINE inline void pack(const Matrix from, float* panels) {
  using S = Simd<kLanes>;
  const int64_t padded = round_up(from.columns, kPanel);
  const auto place = [&](int64_t row, int64_t column)
                         BRIDGE_INLINE { return panels + in_panels(row, column, from.rows); };
  if (from.across == 1) {
    for (int64_t row = 0; row < from.rows; ++row) {
      for (int64_t column = 0; column < padded; column += kLanes) {
        const int64_t count = from.columns - column;
        S::store(place(row, column),
                 count > 0 ? S::load(from.at(row, column), count) : typename S::Floats{});
      }
    }
  } else if (from.down == 1) {
    for (int64_t column = 0; column < padded; column += kLanes) {
      for (int64_t row = 0; row < from.rows; row += kLanes) {
        typename S::Floats square[kLanes] = {};
        BRIDGE_UNROLL for (int j = 0; j < kLanes; ++j) {
          if (column + j >= from.columns) continue;
          square[j] = S::load(from.at(row, column + j), from.rows - row);
        }
        S::transpose(square);
        BRIDGE_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (row + i < from.rows) S::store(place(row + i, column), square[i]);
        }
      }
    }
  } else {
    for (int64_t row = 0; row < from.rows; ++row) {
      for (int64_t column = 0; column < padded; ++column) {
        *place(row, column) = column < from.columns ? *from.at(row, column) : 0;
      }
    }
  }
}

}  // namespace bridge::tiles

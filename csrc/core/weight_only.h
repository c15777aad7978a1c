// Describes the matrices that Paddle's `weight_quantize` writes, in the order that a GPU reads. It
// is header-only, because the executor and the kernels that we supply to Paddle both need it.
#pragma once

#include <cstdint>

namespace bridge {

// Locates the signed codes of a matrix of `terms` by `columns`. A code's position is
// `term_offset(term) + column_offset(column)`. The IR's `dequantised` has the same orders.
struct WeightOnlyLayout {
  static constexpr int64_t kBand = 64;  // the terms that an interleaved column keeps together

  int64_t term_offset(int64_t term) const {
    if (!is_interleaved) return term * columns;
    const int64_t tile = 8 * per_half_word(), in_tile = term % tile;
    return term / kBand * kBand * per_half_word() + term % kBand - in_tile +
           in_tile % 8 * per_half_word() + in_tile / 8;
  }

  int64_t column_offset(int64_t column) const {
    const int64_t half = per_half_word(), in_word = column % (2 * half);
    if (is_interleaved) return column / half * half * terms + column % half * kBand;
    return column - in_word + in_word % 2 * half + in_word / 2;
  }

  int code(const uint8_t* bytes, int64_t position) const {
    if (bits == 8) return bytes[position] - 128;
    return (bytes[position >> 1] >> (position & 1) * 4 & 15) - 8;
  }

  // Writes a code to bytes that started as zeros.
  void put(uint8_t* bytes, int64_t position, int code) const {
    bytes[position * bits / 8] |= (code + (1 << (bits - 1))) << position * bits % 8;
  }

  // Returns the row of the scales that a term uses.
  int64_t group_of(int64_t term) const { return group_size > 0 ? term / group_size : 0; }

  int64_t per_half_word() const { return 16 / bits; }

  int64_t terms, columns, bits;
  int64_t group_size;   // -1 gives each column one scale
  bool is_interleaved;  // as for every architecture but sm70, whose matrix is row-major
};

}  // namespace bridge

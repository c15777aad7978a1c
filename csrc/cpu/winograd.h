// Implements the transforms of Winograd's algorithm for 3x3 convolutions. A patch
// (Winograd's output tile) of m x m results needs (m + 2)^2 products instead of 9 m^2: one
// at each point, or element, of the transformed input and weights. The sum over channels
// at a point is a matrix product.
// Terms from outside a result's window cancel only up to rounding. The kernels therefore test each
// patch, and compute it again by the direct sum where that rounding could show.
#pragma once

#include <array>
#include <limits>

#include "core/kernel.h"
#include "cpu/tile.h"

namespace bridge::tiles {

template <int kHeight, int kWidth>
struct Factors {
  static constexpr int kResults = kHeight, kTerms = kWidth;

  constexpr Factors<kWidth, kHeight> transposed() const {
    Factors<kWidth, kHeight> result;
    for (int n = 0; n < kHeight * kWidth; ++n) {
      result.at[n % kWidth][n / kWidth] = at[n / kWidth][n % kWidth];
    }
    return result;
  }

  double at[kHeight][kWidth] = {};
};

// Builds the three matrices of Toom-Cook multiplication, which evaluates at `nodes`
// and at infinity.
template <int kSide>
struct ToomCook {
  static constexpr int kSpan = kSide + 2;

  explicit constexpr ToomCook(const std::array<double, kSpan - 1>& nodes) {
    for (int i = 0; i < kSpan; ++i) {  // the polynomial that is zero at every other node
      double* const polynomial = input.at[i];
      polynomial[0] = 1;
      for (int other = 0; other < kSpan - 1; ++other) {
        for (int k = kSpan - 1; k >= 0 && other != i; --k) {
          polynomial[k] = (k ? polynomial[k - 1] : 0) - nodes[other] * polynomial[k];
        }
      }
    }
    for (int i = 0; i < kSpan - 1; ++i) {
      double powers[kSpan] = {1}, at_own_node = 0;
      for (int k = 1; k < kSpan; ++k) powers[k] = powers[k - 1] * nodes[i];
      for (int k = 0; k < kSpan; ++k) at_own_node += input.at[i][k] * powers[k];
      for (int k = 0; k < 3; ++k) weights.at[i][k] = powers[k] / at_own_node;
      for (int k = 0; k < kSide; ++k) output.at[k][i] = powers[k];
    }
    weights.at[kSpan - 1][2] = output.at[kSide - 1][kSpan - 1] = 1;
  }

  Factors<kSpan, kSpan> input;
  Factors<kSpan, 3> weights;
  Factors<kSide, kSpan> output;
};

// Holds the transforms for one patch size. With a side of 2, a result is as exact as the direct
// sum, and exact for small integers. With 4, these nodes give a third of the error of the usual 1
// and 2: 3e-6 of the largest result.
template <int kSide>
struct Transforms {
  static constexpr int kSpan = kSide + 2, kPoints = kSpan * kSpan;
  static constexpr ToomCook<kSide> kAll = [] {
    if constexpr (kSide == 2) return ToomCook<2>({0, 1, -1});
    if constexpr (kSide == 4) return ToomCook<4>({0, 0.625, -0.625, 1.5, -1.5});
  }();
  static constexpr auto kInput = kAll.input;
  static constexpr auto kWeights = kAll.weights;
  static constexpr auto kOutput = kAll.output;
  static constexpr auto kWeightsAdjoint = kWeights.transposed();
  static constexpr auto kOutputAdjoint = kOutput.transposed();
};

// Computes `kFactors @ square @ kFactors.T`. It reads `square(i, j)` and calls `finish(i, row)`.
template <const auto& kFactors, typename Square, typename Finish>
BRIDGE_INLINE inline void transform(const Square& square, const Finish& finish) {
  using Floats = decltype(square(0, 0));
  constexpr int kResults = kFactors.kResults, kTerms = kFactors.kTerms;
  const auto mix = [](int result, const Floats* terms) BRIDGE_INLINE {
    Floats sum = -Floats{};  // adding to -0 costs nothing
    BRIDGE_UNROLL for (int k = 0; k < kTerms; ++k) {
      if (const float factor = kFactors.at[result][k]) sum += factor * terms[k];
    }
    return sum;
  };
  Floats half[kResults][kTerms];
  BRIDGE_UNROLL for (int j = 0; j < kTerms; ++j) {
    Floats column[kTerms];
    BRIDGE_UNROLL for (int i = 0; i < kTerms; ++i) column[i] = square(i, j);
    BRIDGE_UNROLL for (int i = 0; i < kResults; ++i) half[i][j] = mix(i, column);
  }
  BRIDGE_UNROLL for (int i = 0; i < kResults; ++i) {
    Floats row[kResults];
    BRIDGE_UNROLL for (int j = 0; j < kResults; ++j) row[j] = mix(j, half[i]);
    finish(i, row);
  }
}

// Calls `transform`, and stores its results `stride` floats apart.
template <const auto& kFactors, int kLanes, typename Square>
BRIDGE_INLINE inline void transform_to(float* to, int64_t stride, const Square& square) {
  transform<kFactors>(square, [&](int, const auto* row) BRIDGE_INLINE {
    BRIDGE_UNROLL for (int j = 0; j < kFactors.kResults; ++j, to += stride) {
      Simd<kLanes>::store(to, row[j]);
    }
  });
}

// Tests a square of results against the terms that were mixed to make them. Their rounding errors
// are proportional to the terms, however small a result itself is.
template <int kLanes>
class RoundingTest {
  using S = Simd<kLanes>;
  using Floats = typename S::Floats;

 public:
  // Adds a term's magnitude to the total, and returns the term. Different values of `chain` use
  // separate accumulators, so that the additions overlap.
  BRIDGE_INLINE Floats term(const Floats& x, int chain) {
    sums_[chain % 2] += S::abs(x);
    return x;
  }

  // Says whether rounding could show. `each_result(visit)` must visit each result that is used.
  template <typename Results>
  BRIDGE_INLINE bool fails(const Results& each_result) const {
    const Floats terms = sums_[0] + sums_[1];
    Floats least = terms;
    each_result([&](const Floats& y) BRIDGE_INLINE {
      const Floats size = S::abs(y);
      least = size < least ? size : least;
    });
    // A result below the noise may be an exact zero. Terms near overflow, and NaN, fail too.
    const Floats noise = terms * kHeadroom * (kNoise / kHeadroom);
    if (S::any(~(least + std::numeric_limits<float>::min() >= noise))) return true;

    // A result that is tiny in all channels has a far larger pixel beside its window.
    const Floats faint = terms * kFaint;
    if (S::any(least > faint) || !S::any(noise > std::numeric_limits<float>::min())) return false;
    bool found = false;
    each_result([&](const Floats& y) BRIDGE_INLINE { found |= !S::any(S::abs(y) > faint); });
    return found;
  }

 private:
  // kNoise and kFaint are fractions of the terms' total magnitude. Measured rounding reaches 1e-7.
  static constexpr float kNoise = 0x1p-22f, kFaint = 0x1p-10f, kHeadroom = 16;

  Floats sums_[2] = {};
};

// Rounds a stride up to an odd number of cache lines, which spreads the points over the cache sets.
constexpr int64_t spread(int64_t floats) { return (ceil_div(floats, kPanel) | 1) * kPanel; }

struct Patch {
  int64_t image, top, left;
};

// Enumerates the patches that cover a batch of results, row by row.
struct Patches {
  Patches(const Dims& results, int64_t side)
      : side(side),
        down(ceil_div(results[2], side)),
        across(ceil_div(results[3], side)),
        count(results[0] * down * across) {}

  Patch operator[](int64_t n) const {
    return {n / across / down, n / across % down * side, n % across * side};
  }

  int64_t side, down, across, count;
};

// Reads channels-last images as if they were surrounded by zeros.
class PaddedImages {
 public:
  PaddedImages(Layout layout, Dims before)
      : layout_(std::move(layout)), before_(std::move(before)), zeros_(layout_.shape[1]) {}

  // Finds the pixels of the square at `patch`, from channel `first` on.
  template <int kSpan>
  BRIDGE_INLINE void locate(void* const* operands, const Patch& patch, int64_t first,
                            const float* (&pixels)[kSpan][kSpan]) const {
    const int64_t height = layout_.shape[2], width = layout_.shape[3];
    const int64_t down = layout_.strides[2], across = layout_.strides[3];
    const int64_t top = patch.top - before_[0], left = patch.left - before_[1];
    const float* const corner = static_cast<const float*>(operands[layout_.slot]) + first +
                                patch.image * layout_.strides[0] + top * down + left * across;
    const float* const zeros = padding();
    for (int i = 0; i < kSpan; ++i) {
      for (int j = 0; j < kSpan; ++j) {
        const bool inside = top + i >= 0 && top + i < height && left + j >= 0 && left + j < width;
        pixels[i][j] = inside ? corner + i * down + j * across : zeros;
      }
    }
  }

  // Transforms some `channels` of the square at `patch`. Channel `first + c` of point p goes to
  // `address(c) + p * stride`.
  template <const auto& kFactors, int kLanes, typename Address>
  BRIDGE_INLINE void transform(void* const* operands, const Patch& patch, const Range& channels,
                               const Address& address, int64_t stride) const {
    const float* pixels[kFactors.kTerms][kFactors.kTerms];
    locate(operands, patch, channels.first, pixels);
    const auto transform_vector = [&](int64_t c, int64_t count) BRIDGE_INLINE {
      transform_to<kFactors, kLanes>(address(c), stride, [&](int i, int j) BRIDGE_INLINE {
        return Simd<kLanes>::load(pixels[i][j] + c, count);
      });
    };
    const int64_t rest = channels.count % kLanes, whole = channels.count - rest;
    for (int64_t c = 0; c < whole; c += kLanes) transform_vector(c, kLanes);
    if (rest) transform_vector(whole, rest);
  }

  const float* padding() const { return zeros_.data(); }
  int64_t channels() const { return layout_.shape[1]; }

 private:
  const Layout layout_;
  const Dims before_;
  const std::vector<float> zeros_;
};

}  // namespace bridge::tiles

// Multiplies by the interleaved codes of Paddle's `weight_quantize`, where they may change between
// runs and so cannot be packed. Each band of a column is contiguous but shuffled, so the kernel
// shuffles the rows to match, and takes dot products.
#include "core/weight_only.h"

#include "core/kernel.h"
#include "cpu/formats.h"
#include "cpu/parallel.h"

namespace bridge::tiles {
namespace {

constexpr int kBand = WeightOnlyLayout::kBand;
constexpr int kTileRows = 3, kTileColumns = 4;
constexpr int64_t kInputsInTask = 64 << 10;  // the rows stay in the L2 cache

// Widens some of a band's codes. Of 4-bit codes, the lower halves of all bytes come first.
template <int kLanes, int kBits>
BRIDGE_INLINE inline auto codes_from(const std::byte* band, int first) {
  constexpr int kBytes = kBand * kBits / 8;
  auto codes = extended<kLanes, int8_t>(band + first % kBytes);
  if constexpr (kBits == 8) {
    codes ^= -128;  // which subtracts the bias from the unsigned byte
  } else {
    codes = first < kBytes ? (codes & 15) - 8 : (codes ^ -128) >> 4;
  }
  return __builtin_convertvector(codes, typename Simd<kLanes>::Floats);
}

class WeightOnlyProduct : public Kernel {
 public:
  explicit WeightOnlyProduct(const KernelSpec& spec)
      : x_(spec.operand("x").slot),
        weight_(spec.operand("weight").slot),
        scales_(spec.operand("scales").slot),
        out_(spec.operand("out").slot),
        rows_(spec.operand("x").shape[0]),
        layout_{spec.operand("x").shape[1], spec.operand("out").shape[1],
                spec.setting<int64_t>("bits"), spec.setting<int64_t>("group_size"), true},
        blocks_(Split::at_most(round_up(kInputsInTask / layout_.terms + 1, kTileRows), rows_,
                               kTileRows)) {
    for (int k = 0; k < kBand; ++k) {
      const int place = layout_.term_offset(k);
      places_[k] = layout_.bits == 8 ? place : place % 2 * kBand / 2 + place / 2;
    }
  }

  size_t scratch_bytes() const override { return rows_ * layout_.terms * sizeof(float); }

  void run(void* const* operands, std::byte* scratch) override {
    const auto* const x = static_cast<const float*>(operands[x_]);
    auto* const shuffled = reinterpret_cast<float*>(scratch);
    const int64_t size = rows_ * layout_.terms, panels = layout_.columns / kPanel;
    parallel_for(size / kBand, size, [&](int64_t begin, int64_t end) {
      for (int64_t band = begin * kBand; band < end * kBand; band += kBand) {
        for (int k = 0; k < kBand; ++k) shuffled[band + places_[k]] = x[band + k];
      }
    });
    share_tasks(blocks_.parts * panels, size * layout_.columns, [&](Tasks& tasks) {
      vectorised([&](auto lanes) BRIDGE_INLINE {
        for (int64_t task; tasks.take(task);) {
          const Range rows = blocks_[task / panels];
          const int64_t first = task % panels * kPanel;
          if (layout_.bits == 8) compute<lanes, 8>(shuffled, rows, first, operands);
          if (layout_.bits == 4) compute<lanes, 4>(shuffled, rows, first, operands);
        }
      });
    });
  }

 private:
  template <int kLanes, int kBits>
  BRIDGE_INLINE void compute(const float* x, const Range& rows, int64_t first,
                             void* const* operands) const {
    for (int64_t row = rows.first, end = row + rows.count; row < end; row += kTileRows) {
      for (int64_t column = first; column < first + kPanel; column += kTileColumns) {
        with_constant<kTileRows>(end - row, [&](auto height) BRIDGE_INLINE {
          multiply<kLanes, kBits, height>(x + row * layout_.terms, row, column, operands);
        });
      }
    }
  }

  template <int kLanes, int kBits, int kHeight>
  BRIDGE_INLINE void multiply(const float* x, int64_t row, int64_t column,
                              void* const* operands) const {
    using S = Simd<kLanes>;
    using Floats = typename S::Floats;
    const int64_t terms = layout_.terms, columns = layout_.columns;
    const std::byte* bands[kTileColumns];
    BRIDGE_UNROLL for (int j = 0; j < kTileColumns; ++j) {
      bands[j] = static_cast<const std::byte*>(operands[weight_]) +
                 layout_.column_offset(column + j) * kBits / 8;
    }
    Tile<kLanes, kHeight, kTileColumns> tile;
    for (int64_t k = 0; k < terms; k += kBand) {
      const float* const scales =
          static_cast<const float*>(operands[scales_]) + layout_.group_of(k) * columns + column;
      BRIDGE_UNROLL for (int n = 0; n < kBand; n += kLanes) {
        BRIDGE_UNROLL for (int j = 0; j < kTileColumns; ++j) {
          // The columns that take turns have two bytes for each term between them.
          const Floats weights = codes_from<kLanes, kBits>(bands[j] + 2 * k, n) * scales[j];
          BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) {
            tile.sums[i][j] += weights * S::load(x + i * terms + k + n);
          }
        }
      }
    }
    float* const out = static_cast<float*>(operands[out_]) + row * columns + column;
    tile.each([&](const Floats& sums, int i, int j) BRIDGE_INLINE {
      out[i * columns + j / kLanes] =
          S::across_lanes(sums, [](Floats& a, const Floats& b) BRIDGE_INLINE { a += b; });
    });
  }

  const size_t x_, weight_, scales_, out_;
  const int64_t rows_;
  const WeightOnlyLayout layout_;
  const Split blocks_;
  int places_[kBand];  // where each term of a band goes in a shuffled row
};

const Registered<WeightOnlyProduct> weight_only("weight_only");

}  // namespace
}  // namespace bridge::tiles

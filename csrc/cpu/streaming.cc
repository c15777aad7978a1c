// Implements a product by packed weights of any format, which it widens in registers.
//
// With few rows, the time goes to reading the weights. A core reads faster from several places at
// once, so a short tile spends its spare registers on several panels. They lie far apart, and each
// is followed in memory by one of the next tile's, which makes a few long streams.
#include "cpu/streaming.h"

#include "cpu/epilogue.h"
#include "cpu/parallel.h"

namespace bridge::tiles {
namespace {

constexpr int kMaxStreams = 6;
constexpr int64_t kInputsInTask = 64 << 10, kMinTiles = 8;  // the rows stay in the L2 cache

constexpr int tallest(int lanes) { return lanes == 4 ? kRows / 2 : kRows; }

// Returns how many panels' sums fit in the registers, beside the operands of a product.
template <typename F>
constexpr int streams_for(int lanes, int height) {
  const int registers = lanes == 16 ? 32 : 16, operands = height + (F::kBits < 32 ? 2 : 1);
  return std::clamp<int>((registers - operands) / (height * kPanel / lanes), 1, kMaxStreams);
}

// Holds a tile's operands. While it is summed, the bytes from `ahead` past each panel are fetched,
// `pace` of them for each term.
struct Walk {
  const float* x;
  int64_t row_stride, terms;
  const std::byte* panels[kMaxStreams];
  int64_t ahead, pace;
};

using Sums = float[kRows][kMaxStreams * kPanel];

template <typename F, int kLanes, int kHeight>
BRIDGE_INLINE inline void multiply(const Walk& walk, Sums& sums) {
  using S = Simd<kLanes>;
  using Floats = typename S::Floats;
  constexpr int kStreams = streams_for<F>(kLanes, kHeight), kWidth = kStreams * kPanel / kLanes;
  const float* rows[kHeight];
  BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) rows[i] = walk.x + i * walk.row_stride;
  const int64_t span = F::kIsScaled ? kGroup : walk.terms, pace = walk.pace * F::kTermsInByte;
  int64_t offset = 0, ahead = walk.ahead;
  const auto panel_of = [&](int column) BRIDGE_INLINE { return walk.panels[column / kPanel]; };

  for (int64_t first = 0; first < walk.terms; first += span) {
    const int64_t scales = offset, end = std::min(first + span, walk.terms);
    offset += F::kIsScaled * kScaleBytes;
    Tile<kLanes, kHeight, kWidth> tile;
    _Pragma("GCC unroll 2") for (int64_t k = first; k < end; k += F::kTermsInByte) {
      if constexpr (kHeight > kRows / 2) {  // a short tile is faster with the CPU's own prefetcher
        BRIDGE_UNROLL for (int s = 0; s < kStreams; ++s) {
          __builtin_prefetch(walk.panels[s] + ahead, 0, 2);
        }
        ahead += pace;
      }
      BRIDGE_UNROLL for (int half = 0; half < F::kTermsInByte; ++half) {
        const auto weights = [&](int j) BRIDGE_INLINE {
          return F::template load<kLanes>(panel_of(j * kLanes) + offset, j * kLanes % kPanel, half);
        };
        // The shorter side of the outer product stays in registers.
        if constexpr (kHeight < kWidth) {
          BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) {
            const Floats w = weights(j);
            BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) tile.sums[i][j] +=
                rows[i][k + half] * w;
          }
        } else {
          Floats w[kWidth];
          BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) w[j] = weights(j);
          tile.each([&](Floats& sum, int i, int column)
                        BRIDGE_INLINE { sum += rows[i][k + half] * w[column / kLanes]; });
        }
      }
      offset += F::kTermBytes * F::kTermsInByte;
    }
    tile.each([&](Floats& sum, int i, int column) BRIDGE_INLINE {
      if constexpr (F::kIsScaled) {
        const Floats before = first ? S::load(&sums[i][column]) : Floats{};
        sum = before + sum * Float32::load<kLanes>(panel_of(column) + scales, column % kPanel);
      }
      S::store(&sums[i][column], sum);
    });
  }
}

template <typename F>
class StreamingProduct : public Kernel {
 public:
  StreamingProduct(const KernelSpec& spec, std::shared_ptr<const PackedMatrix> weights)
      : x_(spec.operand("x")),
        weights_(std::move(weights)),
        rows_(x_.shape[0]),
        height_(ceil_div(rows_, ceil_div(rows_, tallest(native_lanes())))),
        streams_(streams_for<F>(native_lanes(), height_)),
        strips_(
            Split::at_most(streams_, weights_->panels, 1).shared_by(omp_get_max_threads()).parts),
        blocks_(
            Split::at_most(std::max(kMinTiles, kInputsInTask / weights_->terms / height_) * height_,
                           rows_, height_)),
        epilogue_(spec) {}

  std::string implementation() const override { return F::kName; }

  void run(void* const* operands, std::byte*) override {
    share_tasks(blocks_.parts * strips_, rows_ * weights_->terms * weights_->columns,
                [&](Tasks& tasks) {
                  vectorised([&](auto lanes) BRIDGE_INLINE {
                    for (int64_t task; tasks.take(task);) {
                      compute<lanes>(blocks_[task / strips_], task % strips_, operands);
                    }
                  });
                });
  }

 private:
  // Computes some rows of a strip, which has one panel of each stream.
  template <int kLanes>
  BRIDGE_INLINE void compute(const Range& rows, int64_t strip, void* const* operands) const {
    const PackedMatrix& weights = *weights_;
    const int64_t steps = ceil_div(rows.count, height_) * weights.terms;
    Walk walk{nullptr, x_.strides[0],       weights.terms,
              {},      weights.panel_bytes, ceil_div(weights.panel_bytes, steps)};
    for (int s = 0; s < streams_;
         ++s) {  // a stream that has ended repeats the first, which is cached
      const int64_t panel = strip + s * strips_;
      walk.panels[s] = weights.panel(panel < weights.panels ? panel : strip);
    }
    for (int64_t row = rows.first; row < rows.first + rows.count; row += height_) {
      const int64_t top = std::min(row, rows_ - height_);  // the last tile overlaps the one before
      walk.x = static_cast<const float*>(operands[x_.slot]) + top * walk.row_stride;
      alignas(64) Sums sums;
      with_constant<tallest(kLanes)>(
          height_, [&](auto height) BRIDGE_INLINE { multiply<F, kLanes, height>(walk, sums); });
      walk.ahead += walk.pace * weights.terms;
      for (int64_t i = row; i < top + height_; ++i) {
        finish<kLanes>(sums[i - top], i, strip, operands);
      }
    }
  }

  template <int kLanes>
  BRIDGE_INLINE void finish(const float* sums, int64_t row, int64_t strip,
                            void* const* operands) const {
    for (int64_t j = 0; j < streams_ * kPanel; j += kLanes) {
      const int64_t column = (strip + j / kPanel * strips_) * kPanel + j % kPanel;
      if (column >= weights_->columns) return;
      Tile<kLanes, 1, 1> vector;
      vector.sums[0][0] = vector.load(sums + j);
      epilogue_.store(vector, operands, row, column);
    }
  }

  const Layout x_;
  const std::shared_ptr<const PackedMatrix> weights_;
  const int64_t rows_, height_, streams_, strips_;
  const Split blocks_;
  const Epilogue epilogue_;
};

}  // namespace

std::unique_ptr<Kernel> make_streaming_product(const KernelSpec& spec,
                                               std::shared_ptr<const PackedMatrix> weights) {
  return std::visit(
      [&](auto format) -> std::unique_ptr<Kernel> {
        return std::make_unique<StreamingProduct<decltype(format)>>(spec, weights);
      },
      weights->format);
}

}  // namespace bridge::tiles

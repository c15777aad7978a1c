// Computes the weight gradient of a depthwise 2-D convolution, on which oneDNN reaches only a
// twentieth of its peak speed.
#include <algorithm>

#include "core/kernel.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"

namespace bridge::tiles {
namespace {

// Describes one axis of the image, and how the window moves along it.
struct Axis {
  int64_t size, positions, window, stride, dilation, padding;

  int64_t pixel(int64_t position, int64_t tap) const {
    return position * stride + tap * dilation - padding;
  }
  bool contains(int64_t pixel) const { return 0 <= pixel && pixel < size; }
};

// Describes the convolution. Images are dense and channels-last, and the last block of channels
// overlaps the one before it.
struct Geometry {
  int64_t channels, lanes;
  Axis height, width;

  int64_t blocks() const { return ceil_div(channels, lanes); }
  int64_t first_channel(int64_t block) const { return std::min(block * lanes, channels - lanes); }
  int64_t taps() const { return height.window * width.window; }
};

// Adds one row's products for `kTaps` neighbouring taps, whose sums stay in registers.
template <int kLanes, int kTaps>
BRIDGE_INLINE inline void add_row(const Geometry& geometry, int64_t first_tap, const float* x,
                                  const float* dy, float* sums) {
  using V = Simd<kLanes>;
  const Axis width = geometry.width;
  const int64_t channels = geometry.channels;
  typename V::Floats row[kTaps] = {};
  for (int64_t position = 0; position < width.positions; ++position) {
    const auto gradient = V::load(dy + position * channels);
    const int64_t first = width.pixel(position, first_tap);
    auto add = [&](auto is_inside) BRIDGE_INLINE {
      BRIDGE_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        const int64_t pixel = first + tap * width.dilation;
        if (is_inside(pixel)) row[tap] += gradient * V::load(x + pixel * channels);
      }
    };
    if (first >= 0 && first + (kTaps - 1) * width.dilation < width.size) {
      add([](int64_t) { return true; });
    } else {
      add([&](int64_t pixel) { return width.contains(pixel); });
    }
  }
  BRIDGE_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
    float* sum = sums + (first_tap + tap) * kLanes;
    V::store(sum, V::load(sum) + row[tap]);
  }
}

// Adds one row of the output, counted through the batch, to `sums[block][tap][lane]`.
template <int kLanes>
BRIDGE_INLINE inline void add_windows(const Geometry& geometry, int64_t row, const float* x,
                                      const float* dy, float* sums) {
  const auto& [channels, lanes, height, width] = geometry;
  const int64_t image = row / height.positions, position = row % height.positions;
  for (int64_t block = 0; block < geometry.blocks(); ++block) {
    const int64_t channel = geometry.first_channel(block);
    const float* gradients = dy + row * width.positions * channels + channel;
    for (int64_t line = 0; line < height.window; ++line) {
      const int64_t pixel = height.pixel(position, line);
      if (!height.contains(pixel)) continue;
      const float* pixels = x + (image * height.size + pixel) * width.size * channels + channel;
      float* taps = sums + (block * geometry.taps() + line * width.window) * kLanes;
      int64_t tap = 0;
      for (; tap + 5 <= width.window; tap += 5)
        add_row<kLanes, 5>(geometry, tap, pixels, gradients, taps);
      for (; tap + 3 <= width.window; tap += 3)
        add_row<kLanes, 3>(geometry, tap, pixels, gradients, taps);
      for (; tap < width.window; ++tap) add_row<kLanes, 1>(geometry, tap, pixels, gradients, taps);
    }
  }
}

class DepthwiseWeightGradient : public Kernel {
 public:
  explicit DepthwiseWeightGradient(const KernelSpec& spec)
      : x_(spec.operand("x")),
        dy_(spec.operand("dy")),
        out_(spec.operand("out")),
        geometry_{x_.shape[1], native_lanes(), axis(spec, 0), axis(spec, 1)},
        sums_in_part_(geometry_.blocks() * geometry_.taps() * geometry_.lanes),
        parts_(omp_get_max_threads()) {
    if (geometry_.channels < geometry_.lanes)
      throw std::logic_error("too few channels to fill a vector");
  }

  size_t scratch_bytes() const override { return parts_ * sums_in_part_ * sizeof(float); }

  void run(void* const* operands, std::byte* scratch) override {
    const auto* x = static_cast<const float*>(operands[x_.slot]);
    const auto* dy = static_cast<const float*>(operands[dy_.slot]);
    auto* sums = reinterpret_cast<float*>(scratch);
    const Split rows{dy_.shape[0] * geometry_.height.positions, 1, parts_};
    parallel_for(parts_, product(dy_.shape) * geometry_.taps(), [&](int64_t begin, int64_t end) {
      vectorised([&](auto lanes) BRIDGE_INLINE {
        for (int64_t part = begin; part < end; ++part) {
          float* own = sums + part * sums_in_part_;
          std::fill_n(own, sums_in_part_, 0.f);
          const auto [first, count] = rows[part];
          for (int64_t row = first; row < first + count; ++row)
            add_windows<lanes>(geometry_, row, x, dy, own);
        }
      });
    });

    for (int64_t part = 1; part < parts_; ++part)
      for (int64_t i = 0; i < sums_in_part_; ++i) sums[i] += sums[part * sums_in_part_ + i];
    auto* out = static_cast<float*>(operands[out_.slot]);
    const int64_t taps = geometry_.taps(), lanes = geometry_.lanes;
    for (int64_t block = 0; block < geometry_.blocks(); ++block)
      for (int64_t tap = 0; tap < taps; ++tap)
        for (int64_t lane = 0; lane < lanes; ++lane)
          out[(geometry_.first_channel(block) + lane) * taps + tap] = *sums++;
  }

 private:
  Axis axis(const KernelSpec& spec, int index) const {
    return {x_.shape[2 + index],           dy_.shape[2 + index],
            out_.shape[2 + index],         spec.dims("strides")[index],
            spec.dims("dilations")[index], spec.dims("pad_before")[index]};
  }

  const Layout x_, dy_, out_;
  const Geometry geometry_;
  const int64_t sums_in_part_;
  const int64_t parts_;
};

const Registered<DepthwiseWeightGradient> weight_gradient("depthwise_weight_grad");

}  // namespace
}  // namespace bridge::tiles

// The weight gradient of a depthwise 2-D convolution, where oneDNN reaches a twentieth of its peak.
#include <algorithm>
#include <cstring>

#include "core/kernel.h"
#include "cpu/parallel.h"

namespace bridge {
namespace {

constexpr int64_t kLanes = 16;
using Vector = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(4), may_alias));

// One axis of the image, and how the window moves along it.
struct Axis {
  int64_t size, positions, window, stride, dilation, padding;

  int64_t pixel(int64_t position, int64_t tap) const {
    return position * stride + tap * dilation - padding;
  }
  bool contains(int64_t pixel) const { return 0 <= pixel && pixel < size; }
};

// Images are dense and channels-last. The last block of channels overlaps the one before it.
struct Geometry {
  int64_t channels;
  Axis height, width;

  int64_t blocks() const { return (channels + kLanes - 1) / kLanes; }
  int64_t first_channel(int64_t block) const { return std::min(block * kLanes, channels - kLanes); }
  int64_t taps() const { return height.window * width.window; }
};

// Adds one row's products for `Taps` neighbouring taps, whose sums stay in registers.
template <int Taps>
[[gnu::always_inline]] inline void add_row(const Geometry& geometry, int64_t first_tap,
                                           const float* x, const float* dy, Vector* sums) {
  const Axis width = geometry.width;
  const int64_t channels = geometry.channels;
  Vector row[Taps] = {};
  for (int64_t position = 0; position < width.positions; ++position) {
    const Vector gradient = *reinterpret_cast<const Vector*>(dy + position * channels);
    const int64_t first = width.pixel(position, first_tap);
    auto add = [&](auto is_inside) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int tap = 0; tap < Taps; ++tap) {
        const int64_t pixel = first + tap * width.dilation;
        if (!is_inside(pixel)) continue;
        row[tap] += gradient * *reinterpret_cast<const Vector*>(x + pixel * channels);
      }
    };
    if (first >= 0 && first + (Taps - 1) * width.dilation < width.size) {
      add([](int64_t) { return true; });
    } else {
      add([&](int64_t pixel) { return width.contains(pixel); });
    }
  }
  for (int tap = 0; tap < Taps; ++tap) sums[first_tap + tap] += row[tap];
}

// Adds the output's rows [begin, end), counted through the batch, to `sums[block][tap]`.
[[gnu::target_clones("avx512f", "fma", "default")]] void add_rows(const Geometry& geometry,
                                                                  const float* x, const float* dy,
                                                                  int64_t begin, int64_t end,
                                                                  Vector* sums) {
  const auto& [channels, height, width] = geometry;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t image = row / height.positions, position = row % height.positions;
    for (int64_t block = 0; block < geometry.blocks(); ++block) {
      const int64_t channel = geometry.first_channel(block);
      const float* gradients = dy + row * width.positions * channels + channel;
      for (int64_t line = 0; line < height.window; ++line) {
        const int64_t pixel = height.pixel(position, line);
        if (!height.contains(pixel)) continue;
        const float* pixels = x + (image * height.size + pixel) * width.size * channels + channel;
        Vector* taps = sums + block * geometry.taps() + line * width.window;
        int64_t tap = 0;
        for (; tap + 5 <= width.window; tap += 5)
          add_row<5>(geometry, tap, pixels, gradients, taps);
        for (; tap + 3 <= width.window; tap += 3)
          add_row<3>(geometry, tap, pixels, gradients, taps);
        for (; tap < width.window; ++tap) add_row<1>(geometry, tap, pixels, gradients, taps);
      }
    }
  }
}

class DepthwiseWeightGradient : public Kernel {
 public:
  explicit DepthwiseWeightGradient(const KernelSpec& spec)
      : x_(spec.operand("x")),
        dy_(spec.operand("dy")),
        out_(spec.operand("out")),
        geometry_{x_.shape[1], axis(spec, 0), axis(spec, 1)},
        sums_in_part_(geometry_.blocks() * geometry_.taps()),
        parts_(omp_get_max_threads()) {
    if (geometry_.channels < kLanes) throw std::logic_error("too few channels to fill a vector");
  }

  size_t scratch_bytes() const override { return parts_ * sums_in_part_ * sizeof(Vector); }

  void run(void* const* operands, std::byte* scratch) override {
    auto* sums = reinterpret_cast<Vector*>(scratch);
    const int64_t rows = dy_.shape[0] * geometry_.height.positions;
    parallel_for(parts_, product(dy_.shape) * geometry_.taps(), [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        std::memset(sums + part * sums_in_part_, 0, sums_in_part_ * sizeof(Vector));
        add_rows(geometry_, static_cast<const float*>(operands[x_.slot]),
                 static_cast<const float*>(operands[dy_.slot]), rows * part / parts_,
                 rows * (part + 1) / parts_, sums + part * sums_in_part_);
      }
    });

    auto* out = static_cast<float*>(operands[out_.slot]);
    for (int64_t i = 0; i < sums_in_part_; ++i) {
      Vector total = sums[i];
      for (int64_t part = 1; part < parts_; ++part) total += sums[part * sums_in_part_ + i];
      const int64_t taps = geometry_.taps(), channel = geometry_.first_channel(i / taps);
      for (int lane = 0; lane < kLanes; ++lane)
        out[(channel + lane) * taps + i % taps] = total[lane];
    }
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
}  // namespace bridge

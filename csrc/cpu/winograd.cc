// A 3x3 convolution with constant weights by Winograd's F(2x2, 3x3): 16 products for each 2x2 patch
// of results, instead of 36. Its factors are 1 and 1/2, so it is about as exact as the direct sum.
#include <array>

#include "cpu/epilogue.h"
#include "cpu/parallel.h"
#include "onednn/packing.h"
#include "onednn/primitive.h"

namespace bridge::tiles {
namespace {

constexpr int kPoints = 16;
constexpr int64_t kMaxPatches = 5 * kRows;
constexpr int64_t kChannelsInTask = 64;

// As [panel of outputs][point][input channel][output].
std::shared_ptr<const dnnl::memory> transformed(const Layout& weights) {
  const int64_t outputs = weights.shape[0], inputs = weights.shape[1];
  const auto fill = [&](void* memory) {
    const auto spread = [](float a, float b, float c) {
      return std::array<float, 4>{a, (a + b + c) / 2, (a - b + c) / 2, c};
    };
    const Dims& step = weights.strides;
    float* const panels = static_cast<float*>(memory);
    std::fill_n(panels, ceil_div(outputs, kPanel) * kPanel * kPoints * inputs, 0.f);
    for (int64_t n = 0; n < ceil_div(outputs, kPanel) * inputs * kPanel; ++n) {
      const int64_t panel = n / kPanel / inputs, in = n / kPanel % inputs,
                    out = panel * kPanel + n % kPanel;
      if (out >= outputs) continue;
      const float* g = static_cast<const float*>(weights.constant) + out * step[0] + in * step[1];
      std::array<float, 4> rows[3];
      for (auto& row : rows) row = spread(g[0], g[step[3]], g[2 * step[3]]), g += step[2];
      float* to = panels + (panel * kPoints * inputs + in) * kPanel + n % kPanel;
      for (int x = 0; x < 4; ++x) {
        const auto column = spread(rows[0][x], rows[1][x], rows[2][x]);
        for (int y = 0; y < 4; ++y) to[(y * 4 + x) * inputs * kPanel] = column[y];
      }
    }
  };
  const onednn::Desc plain = onednn::describe(weights);
  return onednn::packed(
      {plain, onednn::engine(), const_cast<void*>(weights.constant)},
      {{outputs, inputs, 4, 4}, plain.get_data_type(), dnnl::memory::format_tag::Acdb16a}, fill);
}

class Winograd : public Kernel {
 public:
  explicit Winograd(const KernelSpec& spec)
      : x_(spec.operand("x")),
        shape_(spec.operand("out").shape),
        before_(spec.dims("pad_before")),
        weights_(transformed(spec.operand("weight"))),
        epilogue_(spec),
        terms_(x_.shape[1]),
        down_(ceil_div(shape_[2], 2)),
        across_(ceil_div(shape_[3], 2)),
        patches_(shape_[0] * down_ * across_),
        batch_(ceil_div(patches_, ceil_div(patches_, kMaxPatches) * kRows) * kRows),
        parts_(ceil_div(shape_[1], kChannelsInTask)),
        point_stride_(batch_ * terms_ + kPanel),
        product_stride_(batch_ * kChannelsInTask + kPanel),
        zeros_(terms_) {}

  size_t scratch_bytes() const override { return threads_ * thread_floats() * sizeof(float); }

  void run(void* const* operands, std::byte* scratch) override {
    parallel_for(ceil_div(patches_, batch_) * parts_, product(shape_) * terms_,
                 [&](int64_t begin, int64_t end) {
                   float* points =
                       reinterpret_cast<float*>(scratch) + omp_get_thread_num() * thread_floats();
                   run_vectorised(Tasks{*this, operands, points, points + kPoints * point_stride_,
                                        begin, end});
                 });
  }

 private:
  struct Patch {
    int64_t image, top, left;
  };

  struct Tasks {
    const Winograd& conv;
    void* const* operands;
    float* points;    // [point][patch][input channel]
    float* products;  // [point][patch][output channel of the task]
    int64_t begin, end;

    template <int kLanes>
    BRIDGE_INLINE void run() const {
      Patch patches[kMaxPatches];
      for (int64_t task = begin; task < end; ++task) {
        const int64_t start = task / conv.parts_ * conv.batch_;
        const int64_t count = std::min(conv.batch_, conv.patches_ - start);
        const int64_t first = task % conv.parts_ * kChannelsInTask;
        const int64_t last = std::min(first + kChannelsInTask, conv.shape_[1]);
        for (int64_t i = 0; i < count && (task == begin || first == 0); ++i) {
          transform<kLanes>(patches[i] = conv.patch(start + i), points + i * conv.terms_);
        }
        for (int64_t c = first; c < last; c += Simd<kLanes>::kVectors * kLanes) {
          with_width<kLanes>(last - c, [&](auto width) BRIDGE_INLINE {
            multiply<kLanes, width>(count, c);
            for (int64_t i = 0; i < count; ++i)
              finish<kLanes, width>(patches[i], products + i * kChannelsInTask, c);
          });
        }
      }
    }

    template <int kLanes>
    BRIDGE_INLINE void transform(const Patch& patch, float* to) const {
      using S = Simd<kLanes>;
      const Layout& x = conv.x_;
      const float* image = static_cast<const float*>(operands[x.slot]) + patch.image * x.strides[0];
      const float* pixels[kPoints];
      for (int i = 0; i < kPoints; ++i) {
        const int64_t row = patch.top - conv.before_[0] + i / 4,
                      column = patch.left - conv.before_[1] + i % 4;
        const bool inside = row >= 0 && row < x.shape[2] && column >= 0 && column < x.shape[3];
        pixels[i] =
            inside ? image + row * x.strides[2] + column * x.strides[3] : conv.zeros_.data();
      }
      const auto mix = [](typename S::Floats* d, int step) BRIDGE_INLINE {
        const auto a = d[0], b = d[step], c = d[2 * step], e = d[3 * step];
        d[0] = a - c, d[step] = b + c, d[2 * step] = c - b, d[3 * step] = b - e;
      };
      const int64_t terms = conv.terms_, stride = conv.point_stride_;
      for (int64_t c = 0; c < terms; c += kLanes) {
        typename S::Floats d[kPoints];
        BRIDGE_UNROLL for (int i = 0; i < kPoints; ++i) d[i] = S::load(pixels[i] + c);
        BRIDGE_UNROLL for (int i = 0; i < 4; ++i) mix(d + i, 4);
        BRIDGE_UNROLL for (int i = 0; i < 4; ++i) mix(d + 4 * i, 1);
        BRIDGE_UNROLL for (int i = 0; i < kPoints; ++i) S::store(to + i * stride + c, d[i]);
      }
    }

    template <int kLanes, int kWidth>
    BRIDGE_INLINE void multiply(int64_t count, int64_t first) const {
      const int64_t terms = conv.terms_;
      const auto* weights = static_cast<const float*>(conv.weights_->get_data_handle());
      for (int point = 0; point < kPoints; ++point) {
        for (int64_t top = 0; top < count; top += kRows) {
          const float* rows[kRows];
          BRIDGE_UNROLL for (int i = 0; i < kRows; ++i) {  // spare rows repeat the last
            rows[i] = points + point * conv.point_stride_ + std::min(top + i, count - 1) * terms;
          }
          Tile<kLanes, kRows, kWidth> tile;
          tile.add_products(rows, weights + point * terms * kPanel, kPoints * terms * kPanel, first,
                            terms);
          float* to = products + point * conv.product_stride_ + top * kChannelsInTask;
          tile.each([&](const auto& y, int i, int j)
                        BRIDGE_INLINE { tile.store(to + i * kChannelsInTask + j, y); });
        }
      }
    }

    // Along each axis, the first result is m0 + m1 + m2, and the second m1 - m2 - m3.
    template <int kLanes, int kWidth>
    BRIDGE_INLINE void finish(const Patch& patch, const float* from, int64_t first) const {
      const int64_t height = conv.shape_[2], width = conv.shape_[3], stride = conv.product_stride_;
      for (int down = 0; down < 2 && patch.top + down < height; ++down) {
        for (int across = 0; across < 2 && patch.left + across < width; ++across) {
          const float row_sign = down ? -1 : 1, column_sign = across ? -1 : 1;
          Tile<kLanes, 1, kWidth> tile;
          tile.each([&](auto& y, int, int j) BRIDGE_INLINE {
            const auto row = [&](int i) BRIDGE_INLINE {
              const float* m = from + ((down + i) * 4 + across) * stride + j;
              return tile.load(m) +
                     column_sign * (tile.load(m + stride) + tile.load(m + 2 * stride));
            };
            y = row(0) + row_sign * (row(1) + row(2));
          });
          const int64_t pixel =
              (patch.image * height + patch.top + down) * width + patch.left + across;
          conv.epilogue_.store(tile, operands, pixel, first);
        }
      }
    }
  };

  Patch patch(int64_t n) const {
    return {n / across_ / down_, n / across_ % down_ * 2, n % across_ * 2};
  }
  int64_t thread_floats() const { return kPoints * (point_stride_ + product_stride_); }

  const Layout x_;
  const Dims shape_, before_;
  const std::shared_ptr<const dnnl::memory> weights_;
  const Epilogue epilogue_;
  const int64_t terms_, down_, across_, patches_;
  const int64_t batch_, parts_;  // a task has a batch of patches, and a part of the outputs
  const int64_t point_stride_,
      product_stride_;  // odd numbers of cache lines, to spread over its sets
  const std::vector<float> zeros_;
  const int threads_ = omp_get_max_threads();
};

const Registered<Winograd> winograd("winograd");

}  // namespace
}  // namespace bridge::tiles

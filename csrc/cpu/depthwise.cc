// Implements a depthwise 2-D convolution with constant weights, and its epilogue. A register tile
// holds consecutive pixels of a row. Their windows overlap, so each input is loaded once for all
// the results that it contributes to.
#include "cpu/epilogue.h"
#include "cpu/parallel.h"
#include "onednn/primitive.h"

namespace bridge::tiles {
namespace {

constexpr int kRun = 8;
constexpr int64_t kResultsInTask = 4 << 10;

// Returns the weights packed as [window entry][channel].
std::shared_ptr<const dnnl::memory> by_entry(const Layout& weights) {
  return onednn::packed_as(weights, weights.shape, dnnl::memory::format_tag::cdba);
}

class Depthwise : public Kernel {
 public:
  explicit Depthwise(const KernelSpec& spec)
      : x_(spec.operand("x")),
        out_(spec.operand("out")),
        weights_(by_entry(spec.operand("weight"))),
        window_(spec.dims("window")),
        strides_(spec.dims("strides")),
        dilations_(spec.dims("dilations")),
        before_(spec.dims("pad_before")),
        rows_(Split::at_most(ceil_div(kResultsInTask, out_.shape[1] * out_.shape[3]),
                             out_.shape[0] * out_.shape[2], 1)),
        epilogue_(spec) {
    if (out_.shape[1] < kPanel) throw std::logic_error("too few channels to fill a vector");
  }

  void run(void* const* operands, std::byte*) override {
    const bool dense = dilations_[1] == 1;
    if (dense && strides_[1] == 1 && window_[1] % 3 == 0) return run_with<3, 1>(operands);
    if (dense && strides_[1] == 1 && window_[1] % 5 == 0) return run_with<5, 1>(operands);
    if (dense && strides_[1] == 1 && window_[1] % 7 == 0) return run_with<7, 1>(operands);
    if (dense && strides_[1] == 2 && window_[1] % 3 == 0) return run_with<3, 2>(operands);
    if (dense && strides_[1] == 2 && window_[1] % 5 == 0) return run_with<5, 2>(operands);
    run_with<1, 1>(operands);
  }

 private:
  // Runs the convolution on `kTaps` taps of a window's row at a time. Their inputs are evenly
  // spaced, and the windows of neighbouring results start `kStride` inputs apart.
  template <int kTaps, int kStride>
  void run_with(void* const* operands) const {
    share_tasks(rows_.parts, product(out_.shape) * product(window_) / 2, [&](Tasks& tasks) {
      vectorised([&](auto lanes) BRIDGE_INLINE {
        for (int64_t task; tasks.take(task);) {
          const Range rows = rows_[task];
          for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
            compute_row<lanes, kTaps, kStride>(operands, row);
          }
        }
      });
    });
  }

  template <int kLanes, int kTaps, int kStride>
  BRIDGE_INLINE void compute_row(void* const* operands, int64_t row) const {
    const int64_t channels = out_.shape[1], width = out_.shape[3], spacing = strides_[1] / kStride;
    const int64_t down = x_.strides[2], across = x_.strides[3], input_width = x_.shape[3];
    const int64_t taps = window_[1], gap = dilations_[1], line_gap = dilations_[0];
    const int64_t top = row % out_.shape[2] * strides_[0] - before_[0];
    const int64_t first_line = top < 0 ? ceil_div(-top, line_gap) : 0;
    const int64_t end_line = std::min(window_[0], ceil_div(x_.shape[2] - top, line_gap));
    const float* x = static_cast<const float*>(operands[x_.slot]) +
                     row / out_.shape[2] * x_.strides[0] + top * down;
    const auto* weights = static_cast<const float*>(weights_->get_data_handle());

    for (int64_t column = 0; column < width; column += kRun) {
      const int64_t left = column * strides_[1] - before_[1];
      const int64_t right = left + (kRun - 1) * strides_[1] + (taps - 1) * gap;
      const auto compute_run = [&](auto may_be_padding) BRIDGE_INLINE {
        for (int64_t next = 0; next < channels; next += kLanes) {
          const int64_t c = std::min(next, channels - kLanes);  // the last overlaps the one before
          Tile<kLanes, kRun, 1> tile;
          for (int64_t line = first_line; line < end_line; ++line) {
            for (int64_t tap = 0; tap < taps; tap += kTaps) {
              const float* inputs = x + line * line_gap * down + (left + tap * gap) * across + c;
              const auto input = [&](int n) BRIDGE_INLINE {
                const uint64_t at = left + tap * gap + n * spacing;
                if (may_be_padding && at >= uint64_t(input_width)) return decltype(tile.load(x)){};
                return tile.load(inputs + n * spacing * across);
              };
              add_taps<kTaps, kStride>(tile, input, weights + (line * taps + tap) * channels + c,
                                       channels);
            }
          }
          epilogue_.store(tile, operands, row * width + column, c,
                          std::min<int64_t>(kRun, width - column));
        }
      };
      left < 0 || right >= input_width ? compute_run(std::true_type())
                                       : compute_run(std::false_type());
    }
  }

  template <int kTaps, int kStride, int kLanes, typename Input>
  BRIDGE_INLINE static void add_taps(Tile<kLanes, kRun, 1>& tile, const Input& input,
                                     const float* weights, int64_t channels) {
    typename Simd<kLanes>::Floats factors[kTaps];
    BRIDGE_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      factors[tap] = tile.load(weights + tap * channels);
    }
    BRIDGE_UNROLL for (int n = 0; n < (kRun - 1) * kStride + kTaps; ++n) {
      const auto value = input(n);
      BRIDGE_UNROLL for (int i = 0; i < kRun; ++i) {
        const int tap = n - i * kStride;
        if (0 <= tap && tap < kTaps) tile.sums[i][0] += value * factors[tap];
      }
    }
  }

  const Layout x_, out_;
  const std::shared_ptr<const dnnl::memory> weights_;
  const Dims window_, strides_, dilations_, before_;
  const Split rows_;  // of the result, counted through the batch
  const Epilogue epilogue_;
};

const Registered<Depthwise> depthwise("depthwise");

}  // namespace
}  // namespace bridge::tiles

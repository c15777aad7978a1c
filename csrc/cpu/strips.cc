// Implements convolutions of few input channels, and their gradients. A vector of channels, as
// oneDNN uses, would be mostly empty. But in a channels-last image each row of a window is
// contiguous, and is called a run here.
// A task computes a band: some consecutive rows of the result. It works on a strip: a zero-padded
// copy of the rows of the image that the band reads.
#include "cpu/epilogue.h"
#include "cpu/parallel.h"

namespace bridge::tiles {
namespace {

constexpr int64_t kFloatsInBand = 32 << 10;  // of the strip and the result together

// Holds the geometry that the three kernels share. The image and result are
// dense and channels-last.
class Strips : public Kernel {
 public:
  size_t scratch_bytes() const override {
    return (shared_floats() + threads_ * strip_floats_) * sizeof(float);
  }
  size_t retained_bytes() const override { return starts_.size() * sizeof(int64_t); }

 protected:
  Strips(const KernelSpec& spec, const char* image, const char* weight, const char* result)
      : image_(spec.operand(image)),
        weight_(spec.operand(weight)),
        result_(spec.operand(result)),
        strides_(spec.dims("strides")),
        before_(spec.dims("pad_before")),
        dilation_(spec.dims("dilations")[0]) {
    const int64_t rows = bands_.longest() + overlap_;
    strip_floats_ = round_up(height_for(rows) * pitch_, kPanel) + kPanel;  // vectors overshoot
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < width_; ++column) {
        starts_.push_back(row * strides_[0] * pitch_ + column * strides_[1] * inputs_);
      }
    }
    for (int64_t column = 0; column < columns_; column += native_lanes()) {
      const int64_t row = column / padded_run_, place = column % padded_run_;
      vectors_.push_back({row * dilation_ * pitch_ + place, run_ - place});
    }
  }

  struct Band {
    int64_t image;
    Range rows;
  };

  virtual int64_t shared_floats() const = 0;

  int64_t tasks() const { return image_.shape[0] * bands_.parts; }
  Band band(int64_t task) const { return {task / bands_.parts, bands_[task % bands_.parts]}; }
  int64_t first_pixel(const Band& band) const {
    return (band.image * result_.shape[2] + band.rows.first) * width_;
  }

  // Calls `compute(lanes, task, strip)` for each of `count` tasks.
  template <typename Compute>
  void share(int64_t count, std::byte* scratch, const Compute& compute) const {
    float* const strips = reinterpret_cast<float*>(scratch) + shared_floats();
    share_tasks(count, product(result_.shape) * terms_ / 2, [&](Tasks& tasks) {
      vectorised([&](auto lanes) BRIDGE_INLINE {
        for (int64_t task; tasks.take(task);) {
          compute(lanes, task, strips + tasks.thread() * strip_floats_);
        }
      });
    });
  }

  // Calls `visit(offset in the weight, output, row of the window, place in that row's run)`.
  template <typename Visit>
  void for_each_weight(const Visit& visit) const {
    const Dims& s = weight_.strides;
    for (int64_t output = 0; output < outputs_; ++output) {
      for (int64_t row = 0; row < weight_.shape[2]; ++row) {
        for (int64_t column = 0, place = 0; column < weight_.shape[3]; ++column) {
          for (int64_t input = 0; input < inputs_; ++input, ++place) {
            visit(output * s[0] + input * s[1] + row * s[2] + column * s[3], output, row, place);
          }
        }
      }
    }
  }

  int64_t height_for(int64_t rows) const { return (rows - 1) * strides_[0] + reach_ + 1; }
  int64_t top_of(int64_t result_row) const { return result_row * strides_[0] - before_[0]; }

  float* image_row(void* const* operands, int64_t image, int64_t row) const {
    return static_cast<float*>(operands[image_.slot]) + (image * image_.shape[2] + row) * line_;
  }

  void fill(float* strip, const Band& band, void* const* operands) const {
    const int64_t top = top_of(band.rows.first), height = height_for(band.rows.count);
    std::fill_n(strip, height * pitch_ + kPanel, 0.f);
    for (int64_t row = std::max<int64_t>(top, 0); row < std::min(top + height, image_.shape[2]);
         ++row) {
      std::copy_n(image_row(operands, band.image, row), line_,
                  strip + (row - top) * pitch_ + margin_);
    }
  }

  const int threads_ = omp_get_max_threads();
  const Layout image_, weight_, result_;
  const Dims strides_, before_;
  const int64_t dilation_;  // between rows; there is none between columns
  const int64_t inputs_ = image_.shape[1], outputs_ = result_.shape[1], width_ = result_.shape[3];
  const int64_t run_ = weight_.shape[3] * inputs_, terms_ = weight_.shape[2] * run_;
  // The gradients see a window as `columns_` numbers: its runs, each padded to whole vectors.
  const int64_t padded_run_ = round_up(run_, native_lanes());
  const int64_t columns_ = weight_.shape[2] * padded_run_;
  const int64_t line_ = image_.shape[3] * inputs_, margin_ = before_[1] * inputs_;
  const int64_t pitch_ = std::max(margin_ + line_, (width_ - 1) * strides_[1] * inputs_ + run_);
  const int64_t reach_ = (weight_.shape[2] - 1) * dilation_;
  const int64_t overlap_ = reach_ / strides_[0];  // earlier rows whose windows reach a band's own
  const Split bands_ =
      Split::at_most(ceil_div(kFloatsInBand, strides_[0] * pitch_ + width_ * outputs_) + overlap_,
                     result_.shape[2], 1)
          .shared_by(ceil_div(threads_, image_.shape[0]));
  int64_t strip_floats_;
  Dims starts_;                 // the offset of each pixel's window in a strip
  std::vector<Range> vectors_;  // the vectors that cover a window's runs, from its start
};

class Convolution : public Strips {
 public:
  explicit Convolution(const KernelSpec& spec)
      : Strips(spec, "x", "weight", "out"), epilogue_(spec) {}

  void run(void* const* operands, std::byte* scratch) override {
    const auto* weights = static_cast<const float*>(operands[weight_.slot]);
    float* const panels = reinterpret_cast<float*>(scratch);
    std::fill_n(panels, shared_floats(), 0.f);
    for_each_weight([&](int64_t at, int64_t output, int64_t row, int64_t place) {
      panels[in_panels(row * run_ + place, output, terms_)] = weights[at];
    });
    share(tasks(), scratch, [&](auto lanes, int64_t task, float* strip) BRIDGE_INLINE {
      const Band own = band(task);
      fill(strip, own, operands);
      for_each_tile<lanes>(own.rows.count * width_, outputs_,
                           [&](auto& tile, int64_t pixel, int64_t output) BRIDGE_INLINE {
                             add_windows(tile, strip, pixel, {panels, terms_ * kPanel, output});
                             epilogue_.store(tile, operands, first_pixel(own) + pixel, output);
                           });
    });
  }

 private:
  int64_t shared_floats() const override { return terms_ * round_up(outputs_, kPanel); }

  template <int kLanes, int kHeight, int kWidth>
  BRIDGE_INLINE void add_windows(Tile<kLanes, kHeight, kWidth>& tile, const float* strip,
                                 int64_t pixel, Panels weights) const {
    const float* runs[kHeight];
    BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) runs[i] = strip + starts_[pixel + i];
    for (int64_t row = 0; row < weight_.shape[2]; ++row, weights.data += run_ * kPanel) {
      const int64_t down = row * dilation_ * pitch_;
      tile.add_products([&](int i, int64_t k) BRIDGE_INLINE { return runs[i][down + k]; }, weights,
                        run_);
    }
  }

  const Epilogue epilogue_;
};

// Computes the input gradient by adding each pixel's gradient, times the weights, to its window. A
// band stores only its own rows of the image, so it recomputes the pixels above it whose windows
// reach those rows.
class InputGradient : public Strips {
 public:
  explicit InputGradient(const KernelSpec& spec) : Strips(spec, "out", "weight", "dy") {}

  void run(void* const* operands, std::byte* scratch) override {
    const auto* weights = static_cast<const float*>(operands[weight_.slot]);
    float* const panels = reinterpret_cast<float*>(scratch);
    std::fill_n(panels, shared_floats(), 0.f);
    for_each_weight([&](int64_t at, int64_t output, int64_t row, int64_t place) {
      panels[in_panels(output, row * padded_run_ + place, outputs_)] = weights[at];
    });
    share(tasks(), scratch, [&](auto lanes, int64_t task, float* strip) BRIDGE_INLINE {
      const Band own = band(task);
      const int64_t above = std::min(overlap_, own.rows.first);
      const Band all{own.image, {own.rows.first - above, own.rows.count + above}};
      const auto* dy = static_cast<const float*>(operands[result_.slot]);
      std::fill_n(strip, strip_floats_, 0.f);
      for_each_tile<lanes>(all.rows.count * width_, columns_,
                           [&](auto& tile, int64_t pixel, int64_t column) BRIDGE_INLINE {
                             const float* const rows = dy + (first_pixel(all) + pixel) * outputs_;
                             tile.add_products([&](int i, int64_t k)
                                                   BRIDGE_INLINE { return rows[i * outputs_ + k]; },
                                               {panels, outputs_ * kPanel, column}, outputs_);
                             add_to_windows(tile, strip, pixel, column);
                           });
      store(strip, all, own.rows.first, operands);
    });
  }

 private:
  int64_t shared_floats() const override { return outputs_ * round_up(columns_, kPanel); }

  template <int kLanes, int kHeight, int kWidth>
  BRIDGE_INLINE void add_to_windows(Tile<kLanes, kHeight, kWidth>& tile, float* strip,
                                    int64_t pixel, int64_t column) const {
    tile.each([&](auto& sum, int i, int j) BRIDGE_INLINE {
      const Range& vector = vectors_[(column + j) / kLanes];
      float* const to = strip + starts_[pixel + i] + vector.first;
      tile.store(to, tile.load(to) + sum, vector.count);
    });
  }

  void store(const float* strip, const Band& band, int64_t first_own, void* const* operands) const {
    const int64_t top = top_of(band.rows.first), next = band.rows.first + band.rows.count;
    const int64_t height = image_.shape[2];
    const int64_t end = next == result_.shape[2] ? height : std::min(top_of(next), height);
    for (int64_t row = std::max<int64_t>(top_of(first_own), 0); row < end; ++row) {
      float* const to = image_row(operands, band.image, row);
      if (row - top < height_for(band.rows.count)) {
        std::copy_n(strip + (row - top) * pitch_ + margin_, line_, to);
      } else {  // no window reads it
        std::fill_n(to, line_, 0.f);
      }
    }
  }
};

// Computes the weight gradient. Each part of the batch has its own partial sums, so the result does
// not depend on which thread computes it.
class WeightGradient : public Strips {
 public:
  explicit WeightGradient(const KernelSpec& spec) : Strips(spec, "x", "out", "dy") {}

  void run(void* const* operands, std::byte* scratch) override {
    float* const totals = reinterpret_cast<float*>(scratch);
    share(parts_.parts, scratch, [&](auto lanes, int64_t part, float* strip) BRIDGE_INLINE {
      float* const own = totals + part * part_floats_;
      std::fill_n(own, part_floats_, 0.f);
      for (int64_t n = 0; n < parts_[part].count; ++n) {
        const Band next = band(parts_[part].first + n);
        const auto* dy = static_cast<const float*>(operands[result_.slot]);
        fill(strip, next, operands);
        for_each_tile<lanes>(outputs_, columns_,
                             [&](auto& tile, int64_t output, int64_t column) BRIDGE_INLINE {
                               add_pixels(tile, dy + first_pixel(next) * outputs_ + output, strip,
                                          column, next.rows.count * width_);
                               tile.each([&](auto& sum, int i, int j) BRIDGE_INLINE {
                                 float* const to = own + (output + i) * columns_ + column + j;
                                 tile.store(to, tile.load(to) + sum);
                               });
                             });
      }
    });
    for (int64_t part = 1; part < parts_.parts; ++part) {
      for (int64_t i = 0; i < part_floats_; ++i) totals[i] += totals[part * part_floats_ + i];
    }
    auto* const out = static_cast<float*>(operands[weight_.slot]);
    for_each_weight([&](int64_t at, int64_t output, int64_t row, int64_t place) {
      out[at] = totals[output * columns_ + row * padded_run_ + place];
    });
  }

 private:
  int64_t shared_floats() const override { return parts_.parts * part_floats_; }

  // Adds the pixels' outer products to the tile. Lanes beyond a run get values that nobody reads.
  template <int kLanes, int kHeight, int kWidth>
  BRIDGE_INLINE void add_pixels(Tile<kLanes, kHeight, kWidth>& tile, const float* dy,
                                const float* strip, int64_t column, int64_t pixels) const {
    const float* runs[kWidth];
    BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) {
      runs[j] = strip + vectors_[column / kLanes + j].first;
    }
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      tile.add_outer([&](int i) BRIDGE_INLINE { return dy[pixel * outputs_ + i]; },
                     [&](int j) BRIDGE_INLINE { return runs[j] + starts_[pixel]; });
    }
  }

  const Split parts_{tasks(), 1, std::min<int64_t>(tasks(), 2 * threads_)};
  const int64_t part_floats_ = round_up(outputs_ * columns_, kPanel);
};

const Registered<Convolution> convolution("strips");
const Registered<InputGradient> input_gradient("strips_input_grad");
const Registered<WeightGradient> weight_gradient("strips_weight_grad");

}  // namespace
}  // namespace bridge::tiles

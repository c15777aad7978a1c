// Defines what the two integer convolutions share. Each quantises its input into padded images,
// sums products of whole numbers, and ends with a factor for each channel and the epilogue.
#pragma once

#include "cpu/epilogue.h"
#include "cpu/integer_product.h"
#include "cpu/parallel.h"

namespace bridge::tiles {

using Packed = std::shared_ptr<const dnnl::memory>;

// Reads constant int8 or float32 weights as [output][input][line][tap], even those of a product.
class Filters {
 public:
  explicit Filters(const KernelSpec& spec);

  // Calls `body(filter)`, where `filter(output, input, line, tap)` gives one weight.
  template <typename Body>
  void read(const Body& body) const {
    const auto from = [&](const auto* data) {
      const Dims& s = layout_.strides;
      body([data, a = s[0], b = s[1], c = s[2], d = s[3]](int64_t o, int64_t i, int64_t line,
                                                          int64_t tap) {
        return data[o * a + i * b + line * c + tap * d];
      });
    };
    layout_.dtype == DType::kInt8 ? from(static_cast<const int8_t*>(layout_.constant))
                                  : from(static_cast<const float*>(layout_.constant));
  }

  // Returns the shared copy that `fill` makes in zeroed memory. The shape counts groups, and must
  // differ between arrangements of the same terms.
  Packed packed(Dims shape, Terms terms, const std::function<void(std::byte*)>& fill) const;

  // Returns the largest sum of a filter's magnitudes, or infinity unless all weights fit in int8.
  float largest_sum() const { return *static_cast<const float*>(summary_->get_data_handle()); }
  const Dims& shape() const { return layout_.shape; }

 private:
  Layout layout_;
  Packed summary_;
};

class IntegerLayer : public Kernel {
 public:
  size_t scratch_bytes() const final { return image_bytes() + threads_ * thread_bytes(); }
  void run(void* const* operands, std::byte* scratch) final;

 protected:
  // The quantised images get enough padding for results whose sides are multiples of `unit`.
  IntegerLayer(const KernelSpec& spec, Filters filters, Terms terms, int64_t unit);

  virtual int64_t task_count() const = 0;
  virtual int64_t thread_bytes() const = 0;
  virtual void compute(Tasks& tasks, void* const* operands, const std::byte* images,
                       std::byte* scratch) const = 0;

  // Returns where a pixel of the quantised images starts, counting rows and columns of padding.
  int64_t offset_of(int64_t image, int64_t row, int64_t column) const {
    return ((image * padded_[0] + row) * padded_[1] + column) * pixel_bytes_;
  }

  // Scales and stores a tile of sums. The arguments are those of `Epilogue::store`.
  template <int kLanes, int kHeight, int kWidth>
  BRIDGE_INLINE void store(Tile<kLanes, kHeight, kWidth>& tile, void* const* operands,
                           int64_t pixel, int64_t first, int64_t rows = kHeight) const {
    const float* const factors = static_cast<const float*>(operands[factors_]) + first;
    tile.each([&](auto& y, int, int j) BRIDGE_INLINE {
      y *= tile.load(factors + j, j < (kWidth - 1) * kLanes ? kLanes : outputs_ - first - j);
    });
    epilogue_.store(tile, operands, pixel, first, rows);
  }

  const Layout x_, out_;
  const Filters filters_;
  const Terms terms_;
  const Dims strides_, dilations_;
  const int64_t inputs_, outputs_, pixel_bytes_;
  const int threads_ = omp_get_max_threads();

 private:
  int64_t image_bytes() const;
  // Quantises the input. Returns whether it has a NaN, which no integer can stand for.
  template <typename Term>
  bool quantize(const float* x, Term* images) const;
  // Replaces the results of each window that has a NaN.
  void spread_nans(void* const* operands) const;

  const Dims before_;
  Dims padded_;
  const size_t factors_;
  const Epilogue epilogue_;
  const float scale_, highest_;
  const bool ties_to_even_;
};

// Views a matrix as one row of pixels, which makes a product a 1x1 convolution.
Layout matrix_as_images(Layout layout);

// Returns Winograd's convolution, if it is exact for these weights and its estimated cost is below
// `direct_cost`, in products of words.
std::unique_ptr<Kernel> make_integer_winograd(const KernelSpec& spec, const Filters& filters,
                                              int64_t direct_cost);

// Fetching a word of the weights from memory costs as much as this many products with it.
inline constexpr int64_t kToFetchWord = 5;

}  // namespace bridge::tiles

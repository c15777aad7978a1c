// Implements a direct convolution or a matrix product with constant weights, and its epilogue.
// oneDNN generates code for each size, which takes longer than running a small model. This kernel
// takes any size without generating code.
#include "cpu/layer.h"

#include <utility>

#include "cpu/epilogue.h"
#include "cpu/parallel.h"
#include "cpu/streaming.h"
#include "onednn/primitive.h"

namespace bridge::tiles {
namespace {

// A task has a block of pixels and a part of the output channels. Its operands, and the weights of
// the next part, should stay in the L2 cache.
constexpr int64_t kMinPixels = 8 * kRows, kMaxPixels = 42 * kRows;
constexpr int64_t kInputsInTask = 200 << 10, kWeightsInTask = 100 << 10;

// With fewer channels, as in an RGB image, a loop over them for each window entry is too short.
constexpr int64_t kManyChannels = 8;

// Up to this many rows, a float32 product waits for its weights rather than for its arithmetic.
constexpr int64_t kFewRows = 4 * kRows;

// Views a matrix as one row of pixels, which makes a product a 1x1 convolution.
Layout as_images(Layout matrix) {
  if (matrix.shape.size() == 4) return matrix;
  matrix.shape = {1, matrix.shape[1], 1, matrix.shape[0]};
  matrix.strides = {0, matrix.strides[1], 0, matrix.strides[0]};
  return matrix;
}

// Returns the filters as [panel of outputs][window entry][input channel][output], zero-padded.
std::shared_ptr<const void> packed(const Layout& filters) {
  const auto copy = onednn::packed_as(filters, filters.shape, dnnl::memory::format_tag::Acdb16a);
  return {copy, copy->get_data_handle()};
}

// Holds where a window starts in the input, and a bit for each of its entries that is not padding.
struct Window {
  int64_t offset;
  uint64_t inside;
};

class Layer : public Kernel {
 public:
  Layer(const KernelSpec& spec, std::shared_ptr<const void> weights)
      : x_(as_images(spec.operand("x"))),
        out_(as_images(spec.operand("out"))),
        weights_(std::move(weights)),
        inputs_(x_.shape[1]),
        terms_(inputs_ * product(spec.dims("window"))),
        parts_(split_outputs()),
        blocks_(split_pixels()),
        epilogue_(spec),
        zeros_(inputs_) {
    const Dims size = spec.dims("window"), strides = spec.dims("strides");
    const Dims dilations = spec.dims("dilations"), before = spec.dims("pad_before");
    for (int axis = 0; axis < 2; ++axis) {
      for (int64_t position = 0; position < out_.shape[2 + axis]; ++position) {
        const int64_t start = position * strides[axis] - before[axis];
        Window& window = windows_[axis].emplace_back(Window{start * x_.strides[2 + axis], 0});
        for (int64_t entry = 0; entry < product(size); ++entry) {
          const int64_t at = start + (axis ? entry % size[1] : entry / size[1]) * dilations[axis];
          window.inside |= uint64_t{at >= 0 && at < x_.shape[2 + axis]} << entry;
        }
      }
    }
    for (int64_t entry = 0; entry < product(size); ++entry) {
      entries_.push_back(entry / size[1] * dilations[0] * x_.strides[2] +
                         entry % size[1] * dilations[1] * x_.strides[3]);
      whole_window_ |= uint64_t{1} << entry;
      for (int64_t c = 0; inputs_ < kManyChannels && c < inputs_; ++c) {
        elements_.push_back({entries_.back() + c * x_.strides[1], uint64_t{1} << entry});
      }
    }
  }

  std::string name() const override { return "layer"; }

  void run(void* const* operands, std::byte*) override {
    const int64_t work = product(out_.shape) * (1 + terms_ / 2);
    share_tasks(blocks_.parts * parts_.parts, work, [&](Tasks& tasks) {
      vectorised([&](auto lanes) BRIDGE_INLINE { compute<lanes>(tasks, operands); });
    });
  }

  size_t retained_bytes() const override {
    return (windows_[0].size() + windows_[1].size() + elements_.size()) * sizeof(Window) +
           zeros_.size() * sizeof(float);
  }

 private:
  Split split_outputs() const {
    const bool reuses_weights = product(out_.shape) > kRows * out_.shape[1];
    const int64_t fitting =
        std::clamp(kWeightsInTask / terms_ / kPanel * kPanel, 2 * kPanel, kColumns);
    return Split::at_most(reuses_weights ? fitting : kColumns, out_.shape[1], kPanel);
  }

  // Splits the pixels into blocks. Threads that divide the pixels keep them in their own caches,
  // but each then reads all the weights.
  Split split_pixels() const {
    const int64_t pixels = product(out_.shape) / parts_.total, threads = omp_get_max_threads();
    const int64_t fitting =
        std::clamp(kInputsInTask / inputs_ / kRows * kRows, kMinPixels, kMaxPixels);
    const Split blocks = Split::at_most(fitting, pixels, kRows);
    if (2 * pixels < parts_.total && parts_.parts >= 2 * threads) return blocks;
    return blocks.shared_by(threads);
  }

  template <int kLanes>
  BRIDGE_INLINE void compute(Tasks& tasks, void* const* operands) const {
    const auto* x = static_cast<const float*>(operands[x_.slot]);
    const auto* weights = static_cast<const float*>(weights_.get());
    Window windows[kMaxPixels];
    for (int64_t task, located = -1; tasks.take(task);) {
      const Range pixels = blocks_[task / parts_.parts], part = parts_[task % parts_.parts];
      if (std::exchange(located, pixels.first) != pixels.first) locate(pixels, windows);
      const Range next = parts_[(task + 1) % parts_.parts];
      const bool fits = pixels.count > kRows && next.count * terms_ <= 2 * kWeightsInTask;
      Lookahead ahead(weights + next.first * terms_, fits ? next.count * terms_ : 0,
                      tiles_in<kLanes>(pixels.count, part.count) * terms_);
      for_each_tile<kLanes>(
          pixels.count, part.count, [&](auto& tile, int64_t row, int64_t column) BRIDGE_INLINE {
            const int64_t first = part.first + column;
            add_windows(tile, x, windows + row, {weights, terms_ * kPanel, first}, ahead);
            epilogue_.store(tile, operands, pixels.first + row, first);
          });
    }
  }

  template <int kLanes, int kHeight, int kWidth>
  BRIDGE_INLINE void add_windows(Tile<kLanes, kHeight, kWidth>& tile, const float* x,
                                 const Window* windows, Panels weights, Lookahead& ahead) const {
    uint64_t any = 0, all = whole_window_;
    BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) {
      any |= windows[i].inside, all &= windows[i].inside;
    }
    const float* rows[kHeight];
    if (inputs_ < kManyChannels) {
      BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) rows[i] = x + windows[i].offset;
      const auto element = [&](int i, int64_t k)
                               BRIDGE_INLINE { return rows[i][elements_[k].offset]; };
      const auto element_or_padding = [&](int i, int64_t k) BRIDGE_INLINE {
        return windows[i].inside & elements_[k].inside ? element(i, k) : 0.f;
      };
      if (all == whole_window_) return tile.add_products(element, weights, terms_);
      return tile.add_products(element_or_padding, weights, terms_);
    }
    for (const float* const first_entry = weights.data; any; any &= any - 1) {
      const int entry = __builtin_ctzll(any);
      const float* const start = x + entries_[entry];
      BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) rows[i] = start + windows[i].offset;
      if (!(all >> entry & 1)) {
        BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) {
          if (!(windows[i].inside >> entry & 1)) rows[i] = zeros_.data();
        }
      }
      weights.data = first_entry + entry * inputs_ * kPanel;
      tile.add_products([&](int i, int64_t k) BRIDGE_INLINE { return rows[i][k]; }, weights,
                        inputs_, ahead);
    }
  }

  BRIDGE_INLINE void locate(const Range& pixels, Window* windows) const {
    const int64_t height = out_.shape[2], width = out_.shape[3];
    int64_t column = pixels.first % width, row = pixels.first / width % height;
    for (int64_t i = 0, image = pixels.first / width / height; i < pixels.count; ++i) {
      const Window &down = windows_[0][row], &across = windows_[1][column];
      windows[i] = {image * x_.strides[0] + down.offset + across.offset,
                    down.inside & across.inside};
      if (++column == width) column = 0, ++row;
      if (row == height) row = 0, ++image;
    }
  }

  const Layout x_, out_;
  const std::shared_ptr<const void> weights_;
  const int64_t inputs_, terms_;  // a term for each input channel of each entry of a window
  const Split parts_, blocks_;
  const Epilogue epilogue_;
  const std::vector<float> zeros_;  // stands in for a pixel of padding
  std::vector<Window> windows_[2];  // for each row and each column of the result
  Dims entries_;                    // the offset of each entry of a window from its start
  std::vector<Window> elements_;    // with few channels, each term's offset and its entry's bit
  uint64_t whole_window_ = 0;
};

const bool registered = (register_kernel("layer", make_layer), true);

}  // namespace

std::unique_ptr<Kernel> make_layer(const KernelSpec& spec) {
  const Layout x = spec.operand("x");
  if (x.shape.size() == 4) return std::make_unique<Layer>(spec, packed(spec.operand("weight")));
  const auto matrix = PackedMatrix::of(spec);
  const bool has_dense_rows = x.strides[1] == 1;  // only a few channels may be strided
  if (!std::holds_alternative<Float32>(matrix->format) ||
      (x.shape[0] <= kFewRows && has_dense_rows)) {
    return make_streaming_product(spec, matrix);
  }
  return std::make_unique<Layer>(spec, std::shared_ptr<const void>(matrix, matrix->panel(0)));
}

}  // namespace bridge::tiles

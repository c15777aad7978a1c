// A dense or depthwise convolution with constant weights, or a product with them, and its epilogue.
// oneDNN generates code for each size, which takes longer than running a small model. This needs
// none.
#include "cpu/epilogue.h"
#include "cpu/parallel.h"
#include "onednn/packing.h"
#include "onednn/primitive.h"

namespace bridge::tiles {
namespace {

constexpr int64_t kPixelsInTask = 8 * kRows;
constexpr int64_t kChannelsInTask = 64;  // whose weights stay in the cache for all those pixels

// A matrix is one row of pixels, and its weights have a window of one.
Layout as_images(Layout matrix) {
  if (matrix.shape.size() == 4) return matrix;
  matrix.shape = {1, matrix.shape[1], 1, matrix.shape[0]};
  matrix.strides = {0, matrix.strides[1], 0, matrix.strides[0]};
  return matrix;
}

// As [panel of outputs][window entry][input channel][output], padded with zeros.
std::shared_ptr<const dnnl::memory> in_panels(Layout weights) {
  if (weights.shape.size() == 2) {
    std::swap(weights.shape[0], weights.shape[1]);
    std::swap(weights.strides[0], weights.strides[1]);
  }
  weights.shape.resize(4, 1);
  weights.strides.resize(4, 1);
  const onednn::Desc plain = onednn::describe(weights);
  return onednn::packed({plain, onednn::engine(), const_cast<void*>(weights.constant)},
                        {weights.shape, plain.get_data_type(), dnnl::memory::format_tag::Acdb16a});
}

// Where a window starts in the input, and a bit for each of its entries that is not padding.
struct Window {
  int64_t offset;
  uint64_t inside;
};

class Layer : public Kernel {
 public:
  explicit Layer(const KernelSpec& spec)
      : x_(as_images(spec.operand("x"))),
        out_(as_images(spec.operand("out"))),
        weights_(in_panels(spec.operand("weight"))),
        depthwise_(spec.dim("groups") > 1),
        terms_(depthwise_ ? 1 : x_.shape[1]),
        channels_(out_.shape[1]),
        pixels_(product(out_.shape) / channels_),
        parts_(depthwise_ ? 1 : ceil_div(channels_, kChannelsInTask)),
        epilogue_(spec),
        zeros_(x_.shape[1]) {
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
    }
  }

  void run(void* const* operands, std::byte*) override {
    const int64_t work = pixels_ * channels_ * (1 + terms_ * entries_.size() / 2);
    parallel_for(ceil_div(pixels_, kPixelsInTask) * parts_, work, [&](int64_t begin, int64_t end) {
      run_vectorised(Tasks{*this, operands, static_cast<const float*>(operands[x_.slot]),
                           static_cast<const float*>(weights_->get_data_handle()), begin, end});
    });
  }

  size_t retained_bytes() const override {
    return (windows_[0].size() + windows_[1].size()) * sizeof(Window) +
           zeros_.size() * sizeof(float);
  }

 private:
  struct Tasks {
    const Layer& layer;
    void* const* operands;
    const float *x, *weights;
    int64_t begin, end;

    template <int kLanes>
    BRIDGE_INLINE void run() const {
      Window windows[kPixelsInTask];
      for (int64_t task = begin; task < end; ++task) {
        const int64_t pixel = task / layer.parts_ * kPixelsInTask;
        const int64_t count = std::min(kPixelsInTask, layer.pixels_ - pixel);
        const int64_t first = task % layer.parts_ * kChannelsInTask;
        const int64_t last =
            layer.depthwise_ ? layer.channels_ : std::min(first + kChannelsInTask, layer.channels_);
        if (task == begin || first == 0) layer.locate(pixel, count, windows);
        for (int64_t i = 0, height = 0; i < count; i += height) {
          height = count - i >= kRows ? kRows : 1;
          for (int64_t c = first; c < last; c += Simd<kLanes>::kVectors * kLanes) {
            with_width<kLanes>(last - c, [&](auto width) BRIDGE_INLINE {
              if (height == kRows) return compute<kLanes, kRows, width>(windows + i, pixel + i, c);
              compute<kLanes, 1, width>(windows + i, pixel + i, c);
            });
          }
        }
      }
    }

    template <int kLanes, int kHeight, int kWidth>
    BRIDGE_INLINE void compute(const Window* windows, int64_t pixel, int64_t first) const {
      Tile<kLanes, kHeight, kWidth> tile;
      const int64_t terms = layer.terms_, panel_size = layer.entries_.size() * terms * kPanel;
      uint64_t any = 0, all = ~any;
      BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) any |= windows[i].inside,
          all &= windows[i].inside;
      for (; any; any &= any - 1) {
        const int entry = __builtin_ctzll(any);
        const float* rows[kHeight];
        const int64_t offset = layer.entries_[entry];
        BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) rows[i] = x + offset + windows[i].offset;
        if (!(all >> entry & 1)) {
          BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) {
            if (!(windows[i].inside >> entry & 1)) rows[i] = layer.zeros_.data();
          }
        }
        const float* panels = weights + entry * terms * kPanel;
        if (layer.depthwise_) {
          tile.add_scaled(rows, panels, panel_size, first);
        } else {
          tile.add_products(rows, panels, panel_size, first, terms);
        }
      }
      layer.epilogue_.store(tile, operands, pixel, first);
    }
  };

  void locate(int64_t pixel, int64_t count, Window* windows) const {
    const int64_t height = out_.shape[2], width = out_.shape[3];
    int64_t column = pixel % width, row = pixel / width % height, image = pixel / width / height;
    for (int64_t i = 0; i < count; ++i) {
      const Window &down = windows_[0][row], &across = windows_[1][column];
      windows[i] = {image * x_.strides[0] + down.offset + across.offset,
                    down.inside & across.inside};
      if (++column == width) column = 0, ++row;
      if (row == height) row = 0, ++image;
    }
  }

  const Layout x_, out_;
  const std::shared_ptr<const dnnl::memory> weights_;
  const bool depthwise_;
  const int64_t terms_, channels_, pixels_, parts_;
  const Epilogue epilogue_;
  const std::vector<float> zeros_;  // stands in for a pixel of padding
  std::vector<Window> windows_[2];  // for each row and each column of the result
  Dims entries_;                    // the offset of each entry of a window from its start
};

const Registered<Layer> layer("layer");

}  // namespace
}  // namespace bridge::tiles

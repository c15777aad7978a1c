// Implements the direct convolution and the matrix product of quantised values, and chooses the
// implementation of the `integer` kernel.
#include <cmath>
#include <utility>

#include "cpu/integer.h"

namespace bridge::tiles {
namespace {

// A task has a block of pixels and a part of the output channels. Its sums stay in the L1 cache.
constexpr int64_t kMaxPixels = 12 * kRows;

// Up to this many pixels, the time goes into reading the weights, so bytes beat words even where
// each has to be widened.
constexpr int64_t kFewPixels = 2;

template <typename Weight, Terms kTerms>
class Direct : public IntegerLayer {
  static constexpr int64_t kInGroup = kGroupBytes / sizeof(Weight);

 public:
  Direct(const KernelSpec& spec, const Filters& filters)
      : IntegerLayer(spec, filters, kTerms, 1),
        taps_in_piece_(dilations_[1] == 1 ? filters.shape()[3] : 1),
        groups_(ceil_div(taps_in_piece_ * inputs_, kInGroup)),
        parts_(Split::at_most(kColumns, outputs_, kPanel)),
        blocks_(split_pixels()) {
    for (int64_t line = 0; line < filters.shape()[2]; ++line) {
      for (int64_t tap = 0; tap < filters.shape()[3]; tap += taps_in_piece_) {
        pieces_.push_back(offset_of(0, line * dilations_[0], tap * dilations_[1]));
      }
    }
    const Dims shape = {round_up(outputs_, kPanel), int64_t(pieces_.size()), groups_ + 1};
    weights_ = filters_.packed(shape, kTerms, [&](std::byte* to) { pack(to); });
  }

  std::string implementation() const override {
    if (kTerms == Terms::kFloats) return "floats";
    return std::string(kTerms == Terms::kBytes ? "bytes" : "words") + (has_vnni() ? ", VNNI" : "");
  }

 private:
  int64_t task_count() const override { return blocks_.parts * parts_.parts; }
  int64_t thread_bytes() const override { return kMaxPixels * kColumns * sizeof(int32_t); }
  int64_t all_groups() const { return pieces_.size() * groups_; }
  int64_t weight_bytes(int64_t outputs) const { return outputs * all_groups() * kGroupBytes; }

  Split split_pixels() const {
    const Split blocks = Split::at_most(kMaxPixels, product(out_.shape) / outputs_, kRows);
    return parts_.parts >= 2 * threads_ ? blocks : blocks.shared_by(threads_);
  }

  // Writes the weights as [panel][piece][group][output][term]. After them comes each output's sum
  // for an input of zeros, which as unsigned bytes are 128.
  void pack(std::byte* to) const {
    auto* const at_zero = reinterpret_cast<int32_t*>(to + weight_bytes(round_up(outputs_, kPanel)));
    const int64_t lines = filters_.shape()[2], taps = filters_.shape()[3];
    filters_.read([&](const auto& filter) {
      parallel_for(ceil_div(outputs_, kPanel), product(filters_.shape()), [&](auto from, auto end) {
        for (int64_t output = from * kPanel; output < std::min(outputs_, end * kPanel); ++output) {
          Weight* const column =
              reinterpret_cast<Weight*>(to) + in_panels(0, output, all_groups()) * kInGroup;
          for (int64_t entry = 0; entry < lines * taps; ++entry) {
            const int64_t line = entry / taps, tap = entry % taps;
            size_t term =
                entry / taps_in_piece_ * groups_ * kInGroup + tap % taps_in_piece_ * inputs_;
            for (int64_t input = 0; input < inputs_; ++input, ++term) {
              const Weight weight = filter(output, input, line, tap);
              column[term / kInGroup * kPanel * kInGroup + term % kInGroup] = weight;
              if constexpr (kTerms == Terms::kBytes) at_zero[output] += 128 * weight;
            }
          }
        }
      });
    });
  }

  void compute(Tasks& tasks, void* const* operands, const std::byte* images,
               std::byte* scratch) const override {
    const auto* weights = static_cast<const std::byte*>(weights_->get_data_handle());
    const std::byte* const at_zero = weights + weight_bytes(round_up(outputs_, kPanel));
    auto* const sums = reinterpret_cast<int32_t*>(scratch);
    int64_t windows[kMaxPixels];
    for (int64_t task, located = -1; tasks.take(task);) {
      const Range pixels = blocks_[task / parts_.parts], part = parts_[task % parts_.parts];
      if (std::exchange(located, pixels.first) != pixels.first) locate(pixels, windows);
      multiply(kTerms, {images, windows, pixels.count, pieces_, groups_,
                        weights + weight_bytes(part.first), part.count, sums});
      vectorised([&](auto lanes) BRIDGE_INLINE {
        finish<lanes>(operands, pixels, part, sums, reinterpret_cast<const int32_t*>(at_zero));
      });
    }
  }

  template <int kLanes>
  BRIDGE_INLINE void finish(void* const* operands, const Range& pixels, const Range& part,
                            const int32_t* sums, const int32_t* at_zero) const {
    using S = Simd<kLanes>;
    using Bits = typename Vector<uint32_t, kLanes>::Type;  // whose differences may wrap around
    const auto load = [](const int32_t* from) BRIDGE_INLINE {
      return (Bits)S::load(reinterpret_cast<const float*>(from));
    };
    for (int64_t row = 0; row < pixels.count; row += kRows) {
      for (int64_t column = 0; column < part.count; column += kLanes) {
        Tile<kLanes, kRows, 1> tile;
        tile.each([&](auto& y, int i, int) BRIDGE_INLINE {
          Bits sum = load(sums + (row + i) * kColumns + column);
          if constexpr (kTerms == Terms::kBytes) sum -= load(at_zero + part.first + column);
          y = kTerms == Terms::kFloats
                  ? (typename S::Floats)sum
                  : __builtin_convertvector((typename S::Ints)sum, typename S::Floats);
        });
        store(tile, operands, pixels.first + row, part.first + column,
              std::min<int64_t>(kRows, pixels.count - row));
      }
    }
  }

  void locate(const Range& pixels, int64_t* windows) const {
    const int64_t height = out_.shape[2], width = out_.shape[3];
    int64_t column = pixels.first % width, row = pixels.first / width % height;
    for (int64_t i = 0, image = pixels.first / width / height; i < pixels.count; ++i) {
      windows[i] = offset_of(image, row * strides_[0], column * strides_[1]);
      if (++column == width) column = 0, ++row;
      if (row == height) row = 0, ++image;
    }
  }

  // Neighbouring taps read contiguous inputs, so a whole line of the window is one piece.
  const int64_t taps_in_piece_, groups_;
  const Split parts_, blocks_;
  Dims pieces_;
  Packed weights_;
};

std::unique_ptr<Kernel> make_integer(const KernelSpec& spec) {
  const Filters filters(spec);
  if (std::isinf(filters.largest_sum())) {
    return std::make_unique<Direct<float, Terms::kFloats>>(spec, filters);
  }
  const int64_t pixels = product(spec.operand("out").shape) / filters.shape()[0];
  const int64_t in_words = product(filters.shape()) * (pixels + kToFetchWord);
  if (auto winograd = make_integer_winograd(spec, filters, has_vnni() ? in_words / 2 : in_words)) {
    return winograd;
  }
  if (has_vnni() || pixels <= kFewPixels) {
    return std::make_unique<Direct<int8_t, Terms::kBytes>>(spec, filters);
  }
  return std::make_unique<Direct<int16_t, Terms::kWords>>(spec, filters);
}

const bool registered = (register_kernel("integer", make_integer), true);

}  // namespace
}  // namespace bridge::tiles

#include "cpu/integer.h"

#include <cmath>
#include <limits>

#include "onednn/packing.h"
#include "onednn/primitive.h"

namespace bridge::tiles {
namespace {

// The kernels read whole groups and vectors, even past the last pixel. Their weights are zero
// there.
constexpr int64_t kSlack = 64;
constexpr int64_t kValuesInTask = 16 << 10;

int64_t bytes_of(Terms terms) {
  return terms == Terms::kBytes ? 1 : terms == Terms::kWords ? 2 : 4;
}

// Rounds as `quantize` in bridge/ir/fused/quantization.py does. Clipping commutes with rounding.
template <int kLanes, typename Term>
struct Quantizer {
  using S = Simd<kLanes>;
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;
  static constexpr Term kZero = std::is_same_v<Term, uint8_t> ? 128 : 0;

  BRIDGE_INLINE void convert(const float* from, Term* to, int64_t count) {
    ties_to_even ? convert<true>(from, to, count) : convert<false>(from, to, count);
  }

  template <bool kToEven>
  BRIDGE_INLINE void convert(const float* from, Term* to, int64_t count) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      const auto terms = rounded<kToEven>(S::load(from + i));
      std::memcpy(to + i, &terms, sizeof terms);
    }
    if (i == count) return;
    const auto terms = rounded<kToEven>(S::load(from + i, count - i));
    std::memcpy(to + i, &terms, (count - i) * sizeof(Term));
  }

  template <bool kToEven>
  BRIDGE_INLINE auto rounded(const Floats& x) {
    constexpr float kRounder = 0x1.8p23f, kBelowHalf = 0.5f - 0x1p-25f;
    nans |= x != x;
    Floats y = x * factor;
    y = y > low ? y : low;  // which a NaN becomes
    y = y < high ? y : high;
    Ints whole;
    if constexpr (kToEven) {
      whole = (Ints)(y + kRounder) - (Ints)(Floats{} + kRounder);
    } else {
      const Ints half = ((Ints)y & INT32_MIN) | (Ints)(Floats{} + kBelowHalf);
      whole = __builtin_convertvector(y + (Floats)half, Ints);
    }
    using Terms = typename Vector<Term, kLanes>::Type;
    if constexpr (std::is_same_v<Term, uint8_t>) {  // in one step, GCC would narrow lane by lane
      using Words = typename Vector<int16_t, kLanes>::Type;
      return __builtin_convertvector(__builtin_convertvector(whole, Words) + kZero, Terms);
    } else {
      return __builtin_convertvector(whole, Terms);
    }
  }

  const float factor;
  const Floats low, high;
  const bool ties_to_even;
  Ints nans = {};
};

}  // namespace

Layout matrix_as_images(Layout layout) {
  if (layout.shape.size() == 4) return layout;
  layout.shape = {1, layout.shape[1], 1, layout.shape[0]};
  layout.strides = {0, layout.strides[1], 0, layout.strides[0]};
  return layout;
}

Filters::Filters(const KernelSpec& spec) : layout_(spec.operand("weight")) {
  if (layout_.shape.size() == 2) {
    layout_.shape = {layout_.shape[1], layout_.shape[0], 1, 1};
    layout_.strides = {layout_.strides[1], layout_.strides[0], 1, 1};
  }
  summary_ = packed(
      {1}, Terms::kFloats, [&](std::byte* to) {  // kept as a copy is, so that all sizes share it
        const Dims& size = layout_.shape;
        float largest = 0;
        read([&](const auto& filter) {
          for (int64_t output = 0; output < size[0]; ++output) {
            int64_t sum = 0;
            for (int64_t input = 0; input < size[1]; ++input) {
              for (int64_t line = 0; line < size[2]; ++line) {
                for (int64_t tap = 0; tap < size[3]; ++tap) {
                  const float weight = filter(output, input, line, tap);
                  if (!(weight >= INT8_MIN && weight <= INT8_MAX && weight == int(weight))) {
                    largest = std::numeric_limits<float>::infinity();
                    return;
                  }
                  sum += std::abs(int(weight));
                }
              }
            }
            largest = std::max<float>(largest, sum);
          }
        });
        std::memcpy(to, &largest, sizeof largest);
      });
}

Packed Filters::packed(Dims shape, Terms terms, const std::function<void(std::byte*)>& fill) const {
  using Type = dnnl::memory::data_type;
  const Type type = layout_.dtype == DType::kInt8 ? Type::s8 : Type::f32;
  const dnnl::memory source({layout_.shape, type, layout_.strides}, onednn::engine(),
                            const_cast<void*>(layout_.constant));
  shape.insert(shape.end(), {kGroupBytes / bytes_of(terms), bytes_of(terms)});
  const onednn::Desc bytes(shape, Type::s8, dnnl::memory::format_tag::any);
  return onednn::packed(source, onednn::row_major(bytes), [&](void* to) {
    std::memset(to, 0, product(shape));
    fill(static_cast<std::byte*>(to));
  });
}

IntegerLayer::IntegerLayer(const KernelSpec& spec, Filters filters, Terms terms, int64_t unit)
    : x_(matrix_as_images(spec.operand("x"))),
      out_(matrix_as_images(spec.operand("out"))),
      filters_(std::move(filters)),
      terms_(terms),
      strides_(spec.dims("strides")),
      dilations_(spec.dims("dilations")),
      inputs_(x_.shape[1]),
      outputs_(out_.shape[1]),
      pixel_bytes_(inputs_ * bytes_of(terms)),
      before_(spec.dims("pad_before")),
      factors_(spec.operand("factors").slot),
      epilogue_(spec),
      scale_(spec.setting<double>("scale")),
      highest_(spec.setting<int64_t>("highest")),
      ties_to_even_(spec.setting<int64_t>("ties_to_even")) {
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t last = (round_up(out_.shape[2 + axis], unit) - 1) * strides_[axis] +
                         (filters_.shape()[2 + axis] - 1) * dilations_[axis];
    padded_.push_back(std::max(last + 1, before_[axis] + x_.shape[2 + axis]));
  }
}

int64_t IntegerLayer::image_bytes() const {
  return round_up(offset_of(x_.shape[0], 0, 0), kSlack) + kSlack;
}

template <typename Term>
bool IntegerLayer::quantize(const float* x, Term* images) const {
  const int64_t height = x_.shape[2], width = x_.shape[3], total = x_.shape[0] * product(padded_);
  const Split blocks = Split::at_most(ceil_div(kValuesInTask, inputs_), total, 1);
  std::atomic<bool> has_nan = false;
  share_tasks(blocks.parts, total * inputs_, [&](Tasks& tasks) {
    vectorised([&](auto lanes) BRIDGE_INLINE {
      const auto high = typename Simd<lanes>::Floats{} + highest_;
      Quantizer<lanes, Term> quantizer{highest_ * (1 / scale_), -high - float(ties_to_even_), high,
                                       ties_to_even_};
      for (int64_t task; tasks.take(task);) {
        const Range block = blocks[task];
        // Each turn takes a stretch of a row that is all padding or all pixels.
        for (int64_t at = block.first, end = at + block.count, count; at < end; at += count) {
          const int64_t line = at / padded_[1], row = line % padded_[0] - before_[0];
          const int64_t column = at % padded_[1] - before_[1];
          const int64_t stop = column < 0 ? 0 : column < width ? width : padded_[1] - before_[1];
          count = std::min(end - at, stop - column);
          if (row < 0 || row >= height || column < 0 || column >= width) {
            std::fill_n(images + at * inputs_, count * inputs_, quantizer.kZero);
          } else {
            const int64_t pixel = (line / padded_[0] * height + row) * width + column;
            quantizer.convert(x + pixel * inputs_, images + at * inputs_, count * inputs_);
          }
        }
      }
      if (Simd<lanes>::any(quantizer.nans)) has_nan = true;
    });
  });
  return has_nan;
}

void IntegerLayer::run(void* const* operands, std::byte* scratch) {
  const auto* x = static_cast<const float*>(operands[x_.slot]);
  const bool has_nan = terms_ == Terms::kBytes   ? quantize(x, reinterpret_cast<uint8_t*>(scratch))
                       : terms_ == Terms::kWords ? quantize(x, reinterpret_cast<int16_t*>(scratch))
                                                 : quantize(x, reinterpret_cast<float*>(scratch));
  const int64_t work = product(out_.shape) * (1 + product(filters_.shape()) / outputs_ / 4);
  share_tasks(task_count(), work, [&](Tasks& tasks) {
    compute(tasks, operands, scratch, scratch + image_bytes() + tasks.thread() * thread_bytes());
  });
  if (has_nan) spread_nans(operands);
}

void IntegerLayer::spread_nans(void* const* operands) const {
  const auto* x = static_cast<const float*>(operands[x_.slot]);
  const int64_t height = out_.shape[2], width = out_.shape[3], taps = filters_.shape()[3];
  const auto has_nan = [&](int64_t pixel, int64_t entry) {
    const int64_t row = pixel / width % height * strides_[0] + entry / taps * dilations_[0];
    const int64_t column = pixel % width * strides_[1] + entry % taps * dilations_[1];
    const int64_t down = row - before_[0], across = column - before_[1];
    if (down < 0 || down >= x_.shape[2] || across < 0 || across >= x_.shape[3]) return false;
    const float* first =
        x + ((pixel / width / height * x_.shape[2] + down) * x_.shape[3] + across) * inputs_;
    return std::any_of(first, first + inputs_, [](float value) { return std::isnan(value); });
  };
  for (int64_t pixel = 0; pixel < out_.shape[0] * height * width; ++pixel) {
    bool found = false;
    for (int64_t entry = 0; entry < filters_.shape()[2] * taps; ++entry) {
      found = found || has_nan(pixel, entry);
    }
    for (int64_t first = 0; found && first < outputs_; first += 4) {
      Tile<4, 1, 1> tile;
      tile.sums[0][0] += std::numeric_limits<float>::quiet_NaN();
      store(tile, operands, pixel, first);
    }
  }
}

}  // namespace bridge::tiles

// Implements a 3x3 convolution of quantised values by Winograd's algorithm, without any rounding.
// The transforms are scaled until they have whole coefficients, and their results fit in 16 bits.
// The sums may wrap around at 32 bits, which does no harm as long as the final one has not.
#include <utility>

#include "cpu/integer.h"
#include "cpu/winograd.h"

namespace bridge::tiles {
namespace {

constexpr int64_t kMaxPatches = 6 * kRows;
constexpr int64_t kBytesInTask = 256 << 10;  // of transformed inputs and sums, for the L2 cache

// All are unsigned, so that they wrap around.
constexpr int64_t kWordsInVector = 16;
using Words = Vector<uint16_t, kWordsInVector>::Type;

// Holds the transforms along one axis, for a patch of `kSide` results. In two dimensions they give
// each result times `kOdd << kShift`.
template <int kSide>
struct WholeTransforms;

template <>
struct WholeTransforms<2> {
  static constexpr uint32_t kShift = 2, kOdd = 1, kInverseOfOdd = 1;

  static constexpr auto input = [](const auto* d, auto* to) BRIDGE_INLINE {
    to[0] = d[0] - d[2], to[1] = d[1] + d[2], to[2] = d[2] - d[1], to[3] = d[1] - d[3];
  };
  static constexpr auto weights = [](const auto* g, auto* to) BRIDGE_INLINE {
    to[0] = 2 * g[0], to[1] = g[0] + g[2] + g[1], to[2] = g[0] + g[2] - g[1], to[3] = 2 * g[2];
  };
  static constexpr auto output = [](const auto* m, auto* to) BRIDGE_INLINE {
    to[0] = m[0] + m[1] + m[2], to[1] = m[1] - m[2] - m[3];
  };
};

// The nodes are 0, 1, -1, 2 and -2. Inputs grow 10 times along each axis, and weights 12 times.
template <>
struct WholeTransforms<4> {
  static constexpr uint32_t kShift = 6, kOdd = 9, kInverseOfOdd = 0x38e38e39;

  static constexpr auto input = [](const auto* d, auto* to) BRIDGE_INLINE {
    const auto even = d[4] - 4 * d[2], odd = d[3] - 4 * d[1];
    const auto far_even = d[4] - d[2], far_odd = d[3] - d[1];
    to[0] = 4 * (d[0] - d[2]) + far_even;
    to[1] = even + odd, to[2] = even - odd;
    to[3] = far_even + 2 * far_odd, to[4] = far_even - 2 * far_odd;
    to[5] = d[5] - d[3] - 4 * far_odd;
  };
  static constexpr auto weights = [](const auto* g, auto* to) BRIDGE_INLINE {
    to[0] = 6 * g[0];
    to[1] = -(4 * (g[0] + g[2] + g[1])), to[2] = 4 * (g[1] - g[0] - g[2]);
    to[3] = g[0] + 4 * g[2] + 2 * g[1], to[4] = g[0] + 4 * g[2] - 2 * g[1];
    to[5] = 6 * g[2];
  };
  static constexpr auto output = [](const auto* m, auto* to) BRIDGE_INLINE {
    const auto even = m[1] + m[2], odd = m[1] - m[2];
    const auto far_even = m[3] + m[4], far_odd = m[3] - m[4];
    to[0] = m[0] + even + far_even, to[1] = odd + 2 * far_odd;
    to[2] = even + 4 * far_even, to[3] = odd + 8 * far_odd + 4 * m[5];
  };
};

// Applies `along_axis` to both axes of `square(i, j)`, and calls `finish(i, row)` with the results.
template <int kTerms, int kResults, typename Transform, typename Square, typename Finish>
BRIDGE_INLINE inline void both_axes(const Transform& along_axis, const Square& square,
                                    const Finish& finish) {
  using Values = decltype(square(0, 0));
  Values half[kResults][kTerms];
  BRIDGE_UNROLL for (int j = 0; j < kTerms; ++j) {
    Values column[kTerms], mixed[kResults];
    BRIDGE_UNROLL for (int i = 0; i < kTerms; ++i) column[i] = square(i, j);
    along_axis(column, mixed);
    BRIDGE_UNROLL for (int i = 0; i < kResults; ++i) half[i][j] = mixed[i];
  }
  BRIDGE_UNROLL for (int i = 0; i < kResults; ++i) {
    Values row[kResults];
    along_axis(half[i], row);
    finish(i, row);
  }
}

template <typename Values>
BRIDGE_INLINE inline Values load(const void* from) {
  Values values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

Split split_patches(const Patches& patches, int64_t inputs, int64_t outputs) {
  const int64_t points = (patches.side + 2) * (patches.side + 2), threads = omp_get_max_threads();
  const int64_t fitting = kBytesInTask / points / (2 * inputs + 4 * kColumns) / kRows * kRows;
  const bool weights_are_near = 2 * points * inputs * outputs < 2 * kBytesInTask;
  const Split batches = Split::at_most(
      weights_are_near ? std::clamp<int64_t>(fitting, kRows, kMaxPatches) : kMaxPatches,
      patches.count, kRows);
  return outputs >= threads * kColumns ? batches : batches.shared_by(threads);
}

template <int kSide>
class IntegerWinograd : public IntegerLayer {
  using T = WholeTransforms<kSide>;
  static constexpr int kSpan = kSide + 2, kPoints = kSpan * kSpan;
  static_assert(T::kOdd * T::kInverseOfOdd == 1);

 public:
  // Says whether no input can make a scaled result overflow.
  static bool is_exact(const Filters& filters) {
    return 128 * filters.largest_sum() < 1u << (31 - T::kShift);
  }

  // Estimates the cost, in products of words.
  static int64_t cost(const Dims& results, int64_t inputs) {
    constexpr int64_t kToTransformInput = 12, kToTransformSum = 24;
    const Patches patches(results, kSide);
    const int64_t outputs = results[1], batches = split_patches(patches, inputs, outputs).parts;
    const int64_t transforms = inputs * kToTransformInput + outputs * kToTransformSum;
    return kPoints * (inputs * outputs * (patches.count + batches * kToFetchWord) +
                      patches.count * transforms);
  }

  IntegerWinograd(const KernelSpec& spec, const Filters& filters)
      : IntegerLayer(spec, filters, Terms::kWords, kSide),
        groups_(ceil_div(inputs_, 2)),
        patches_(out_.shape, kSide),
        batches_(split_patches(patches_, inputs_, outputs_)),
        parts_(Split::at_most(kColumns, outputs_, kPanel)),
        row_bytes_(spread(groups_) * kGroupBytes),
        input_bytes_(spread(batches_.longest() * spread(groups_)) * kGroupBytes),
        sum_count_(spread(batches_.longest() * kColumns)),
        weights_(filters_.packed({round_up(outputs_, kPanel), groups_, kSpan, kSpan}, terms_,
                                 [&](std::byte* to) { transform_weights(to); })) {
    for (int64_t n = 0; n < kMaxPatches; ++n) rows_[n] = n * row_bytes_;
  }

  std::string implementation() const override {
    return std::string(kSide == 2 ? "F(2x2, 3x3)" : "F(4x4, 3x3)") + (has_vnni() ? ", VNNI" : "");
  }

 private:
  int64_t task_count() const override { return batches_.parts * parts_.parts; }
  int64_t thread_bytes() const override {
    return kPoints * (input_bytes_ + sum_count_ * sizeof(int32_t));
  }
  int64_t weight_bytes(int64_t outputs) const {
    return round_up(outputs, kPanel) * groups_ * kGroupBytes;
  }

  // Writes the weights in the order in which they are read: [part][point][panel][group][output].
  void transform_weights(std::byte* to) const {
    constexpr int64_t kOutputs = kWordsInVector / 2;
    filters_.read([&](const auto& filter) {
      const auto transform_group = [&](const Range& part, int64_t first, int64_t group) {
        Words window[3][3] = {};
        for (int64_t n = 0; n < kWordsInVector; ++n) {
          const int64_t output = part.first + first + n / 2, input = 2 * group + n % 2;
          for (int entry = 0; entry < 9 && output < outputs_ && input < inputs_; ++entry) {
            window[entry / 3][entry % 3][n] = int16_t(filter(output, input, entry / 3, entry % 3));
          }
        }
        std::byte* const start = to + kPoints * weight_bytes(part.first) +
                                 in_panels(group, first, groups_) * kGroupBytes;
        both_axes<3, kSpan>(
            T::weights, [&](int i, int j) BRIDGE_INLINE { return window[i][j]; },
            store_points(start, weight_bytes(part.count)));
      };
      parallel_for(parts_.parts, product(filters_.shape()), [&](int64_t n, int64_t end) {
        for (; n < end; ++n) {
          const Range part = parts_[n];
          for (int64_t first = 0; first < part.count; first += kOutputs) {
            for (int64_t group = 0; group < groups_; ++group) transform_group(part, first, group);
          }
        }
      });
    });
  }

  // Returns a `finish` for `both_axes` that stores the points `stride` bytes apart.
  static auto store_points(std::byte* to, int64_t stride) {
    return [=](int i, const Words* row) BRIDGE_INLINE {
      BRIDGE_UNROLL for (int j = 0; j < kSpan; ++j) {
        const Words point = row[j];
        std::memcpy(to + (i * kSpan + j) * stride, &point, sizeof point);
      }
    };
  }

  void compute(Tasks& tasks, void* const* operands, const std::byte* images,
               std::byte* scratch) const override {
    std::byte* const inputs = scratch;  // [point][patch][input channel]
    auto* const sums = reinterpret_cast<int32_t*>(scratch + kPoints * input_bytes_);
    const auto* weights = static_cast<const std::byte*>(weights_->get_data_handle());
    for (int64_t task, transformed = -1; tasks.take(task);) {
      const Range batch = batches_[task / parts_.parts], part = parts_[task % parts_.parts];
      if (std::exchange(transformed, batch.first) != batch.first) {
        vectorised([&](auto) BRIDGE_INLINE { transform_inputs(images, batch, inputs); });
      }
      const std::byte* panels = weights + kPoints * weight_bytes(part.first);
      for (int point = 0; point < kPoints; ++point, panels += weight_bytes(part.count)) {
        multiply(Terms::kWords, {inputs + point * input_bytes_, rows_, batch.count, one_piece_,
                                 groups_, panels, part.count, sums + point * sum_count_});
      }
      vectorised([&](auto lanes) BRIDGE_INLINE {
        for (int64_t n = 0; n < batch.count; ++n) {
          finish<lanes>(operands, patches_[batch.first + n], part, sums + n * kColumns);
        }
      });
    }
  }

  BRIDGE_INLINE void transform_inputs(const std::byte* images, const Range& batch,
                                      std::byte* to) const {
    const int64_t down = offset_of(0, 1, 0), across = pixel_bytes_, stride = input_bytes_;
    for (int64_t n = 0; n < batch.count; ++n, to += row_bytes_) {
      const Patch patch = patches_[batch.first + n];
      const std::byte* const corner = images + offset_of(patch.image, patch.top, patch.left);
      for (int64_t at = 0; at < across; at += sizeof(Words)) {
        const auto pixel = [&](int i, int j) BRIDGE_INLINE {
          return load<Words>(corner + i * down + j * across + at);
        };
        both_axes<kSpan, kSpan>(T::input, pixel, store_points(to + at, stride));
      }
    }
  }

  // Applies the output transform, undoes its scaling and stores a patch.
  template <int kLanes>
  BRIDGE_INLINE void finish(void* const* operands, const Patch& patch, const Range& part,
                            const int32_t* sums) const {
    using S = Simd<kLanes>;
    using Bits = typename Vector<uint32_t, kLanes>::Type;
    const int64_t height = out_.shape[2], width = out_.shape[3], stride = sum_count_;
    const int64_t rows = std::min<int64_t>(kSide, height - patch.top);
    const int64_t columns = std::min<int64_t>(kSide, width - patch.left);
    const int64_t corner = (patch.image * height + patch.top) * width + patch.left;
    for (int64_t c = 0; c < part.count; c += kLanes) {
      Bits scaled[kSide][kSide];
      both_axes<kSpan, kSide>(
          T::output,
          [&](int i, int j)
              BRIDGE_INLINE { return load<Bits>(sums + (i * kSpan + j) * stride + c); },
          [&](int i, const Bits* row) BRIDGE_INLINE {
            BRIDGE_UNROLL for (int j = 0; j < kSide; ++j) scaled[i][j] = row[j];
          });
      for (int64_t down = 0; down < rows; ++down) {
        Tile<kLanes, kSide, 1> tile;
        tile.each([&](auto& y, int across, int) BRIDGE_INLINE {
          const auto sum = (typename S::Ints)(scaled[down][across] * T::kInverseOfOdd) >> T::kShift;
          y = __builtin_convertvector(sum, typename S::Floats);
        });
        store(tile, operands, corner + down * width, part.first + c, columns);
      }
    }
  }

  const int64_t groups_;
  const Patches patches_;
  const Split batches_, parts_;
  const int64_t row_bytes_;                // from one patch's inputs to the next
  const int64_t input_bytes_, sum_count_;  // from one point to the next
  const Packed weights_;
  const Dims one_piece_ = {0};
  int64_t rows_[kMaxPatches];
};

}  // namespace

std::unique_ptr<Kernel> make_integer_winograd(const KernelSpec& spec, const Filters& filters,
                                              int64_t direct_cost) {
  const Dims ones = {1, 1}, &shape = filters.shape(), results = spec.operand("out").shape;
  if (shape[2] != 3 || shape[3] != 3 || spec.dims("strides") != ones ||
      spec.dims("dilations") != ones || shape[1] < kWordsInVector) {
    return nullptr;
  }
  using Small = IntegerWinograd<2>;
  using Large = IntegerWinograd<4>;
  const int64_t small = Small::is_exact(filters) ? Small::cost(results, shape[1]) : INT64_MAX;
  const int64_t large = Large::is_exact(filters) ? Large::cost(results, shape[1]) : INT64_MAX;
  if (std::min(small, large) >= direct_cost) return nullptr;
  if (large < small) return std::make_unique<Large>(spec, filters);
  return std::make_unique<Small>(spec, filters);
}

}  // namespace bridge::tiles

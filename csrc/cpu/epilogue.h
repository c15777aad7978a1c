// Implements the epilogue of a register tile: stores activation(sums + bias + residual) *
// gain + shift.
#pragma once

#include "core/kernel.h"
#include "cpu/tile.h"

namespace bridge::tiles {

// An instance applies one step's epilogue. The result and the residual are dense and channels-last.
class Epilogue {
 public:
  explicit Epilogue(const KernelSpec& spec)
      : out_(spec.operand("out").slot),
        bias_(slot(spec, "bias")),
        residual_(slot(spec, "residual")),
        channels_(spec.operand("out").shape[1]),
        activation_(kActivations.at(spec.setting<std::string>("activation"))),
        gain_(spec.setting_or("gain", 1.0)),
        shift_(spec.setting_or("shift", -0.0)) {}

  // Finishes and stores the tile's first `rows` rows, which are the pixels from `pixel` on. Its
  // columns are the channels from `first` on.
  template <int kLanes, int kHeight, int kWidth>
  BRIDGE_INLINE void store(Tile<kLanes, kHeight, kWidth>& tile, void* const* operands,
                           int64_t pixel, int64_t first, int64_t rows = kHeight) const {
    using Floats = typename Simd<kLanes>::Floats;
    const int64_t channels = channels_, corner = pixel * channels + first;
    const auto count = [&](int j) BRIDGE_INLINE {  // only the last vector can be partial
      return j < (kWidth - 1) * kLanes ? kLanes : channels - first - j;
    };
    const auto add = [&](size_t operand, int64_t offset, int64_t stride) BRIDGE_INLINE {
      const float* from = static_cast<const float*>(operands[operand]) + offset;
      tile.each([&](Floats& y, int i, int j) BRIDGE_INLINE {
        if (i < rows) y += tile.load(from + i * stride + j, count(j));
      });
    };
    if (bias_) add(*bias_, first, 0);
    if (residual_) add(*residual_, corner, channels);

    const float gain = gain_, shift = shift_;
    float* const to = static_cast<float*>(operands[out_]) + corner;
    if (activation_ > kHardswish) {  // too long to unroll, and in need of the registers
      Floats sums[kHeight][kWidth];
      tile.each([&](Floats& y, int i, int j) BRIDGE_INLINE { sums[i][j / kLanes] = y; });
      _Pragma("GCC unroll 1") for (int64_t n = 0; n < rows * kWidth; ++n) {
        const int64_t i = n / kWidth, j = n % kWidth * kLanes;
        const Floats y = sums[i][n % kWidth];
        tile.store(to + i * channels + j, y * gate<kLanes>(y) * gain + shift, channels - first - j);
      }
      return;
    }
    if (activation_ == kRelu) {
      tile.each([](Floats& y, int, int) BRIDGE_INLINE { y = y > 0 ? y : Floats{}; });
    } else if (activation_ == kHardswish) {
      tile.each([&](Floats& y, int, int)
                    BRIDGE_INLINE { y *= tile.clip(y * (1.f / 6) + 0.5f, 0, 1); });
    }
    tile.each([&](Floats& y, int i, int j) BRIDGE_INLINE {
      if (i < rows) tile.store(to + i * channels + j, y * gain + shift, count(j));
    });
  }

 private:
  enum Activation { kNone, kRelu, kHardswish, kSwish, kGelu, kGeluTanh };
  static inline const std::map<std::string, Activation> kActivations = {
      {"", kNone},       {"relu", kRelu}, {"hardswish", kHardswish},
      {"swish", kSwish}, {"gelu", kGelu}, {"gelu_tanh", kGeluTanh}};

  template <int kLanes, typename Floats>
  BRIDGE_INLINE Floats gate(const Floats& y) const {
    constexpr float kSlope = 1.59576912f, kCubic = 0.044715f;
    if (activation_ == kGelu) return Simd<kLanes>::normal_distribution(y);
    return Simd<kLanes>::sigmoid(activation_ == kSwish ? y
                                                       : y * (kSlope + kSlope * kCubic * (y * y)));
  }

  static std::optional<size_t> slot(const KernelSpec& spec, const std::string& name) {
    const auto operand = spec.optional_operand(name);
    return operand ? std::optional(operand->slot) : std::nullopt;
  }

  const size_t out_;
  const std::optional<size_t> bias_, residual_;
  const int64_t channels_;
  const Activation activation_;
  const float gain_, shift_;
};

}  // namespace bridge::tiles

// Widens vectors of a half type to float32, and rounds floats to the values that one can hold.
#pragma once

#include <algorithm>

#include "core/runnable.h"
#include "cpu/formats.h"

namespace bridge::tiles {

template <int kLanes>
BRIDGE_INLINE inline typename Simd<kLanes>::Ints lane_numbers() {
  typename Simd<kLanes>::Ints numbers{};
  BRIDGE_UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Loads `count` booleans, one into each lane.
template <int kLanes>
BRIDGE_INLINE inline auto load_flags(const uint8_t* from, int64_t count) {
  std::byte last[kLanes] = {};
  if (count < kLanes) std::memcpy(last, from, count);
  return extended<kLanes, int8_t>(count < kLanes ? last : reinterpret_cast<const std::byte*>(from));
}

template <int kLanes, typename Half>
BRIDGE_INLINE inline void widen(const uint16_t* from, int64_t count, float* to) {
  const auto step = [&](const uint16_t* halves, int64_t j, int64_t left) BRIDGE_INLINE {
    const auto* const bytes = reinterpret_cast<const std::byte*>(halves);
    Simd<kLanes>::store(to + j, Half::template load<kLanes>(bytes, 0), left);
  };
  int64_t j = 0;
  for (; j + kLanes <= count; j += kLanes) step(from + j, j, kLanes);
  if (j == count) return;
  uint16_t last[kLanes] = {};
  std::copy(from + j, from + count, last);
  step(last, j, count - j);
}

// Rounds to the nearest number of a type, with ties to even.
template <int kLanes>
BRIDGE_INLINE inline auto rounded(const typename Simd<kLanes>::Floats& x, DType type) {
  using Floats = typename Simd<kLanes>::Floats;
  using Ints = typename Simd<kLanes>::Ints;
  if (type == DType::kFloat32) return x;
  const Ints bits = (Ints)x;
  if (type == DType::kBFloat16)
    return x != x ? x : (Floats)((bits + 0x7FFF + (bits >> 16 & 1)) & ~0xFFFF);
  // Adding a power of two that is 13 bits larger leaves no room for the bits that float16 lacks.
  constexpr int32_t kExponent = 0x7F800000;
  const Floats size = Simd<kLanes>::abs(x), power = (Floats)(bits & kExponent);
  const Floats large = (power < 0x1p-14f ? 0x1p-14f : power) * 0x1p13f;
  const Ints nearest = size >= 65520.f ? kExponent : (Ints)(size + large - large);
  return (Floats)(nearest | (bits & INT32_MIN));
}

}  // namespace bridge::tiles

// Defines the formats of packed weights, each of which widens to float32 in registers.
//
// A panel holds `kPanel` columns as [term][column]. In a scaled format, each group of `kGroup`
// terms starts with a float32 scale for each column. `load` reads one term's columns from `column`
// on.
#pragma once

#include <cstddef>

#include "cpu/tile.h"

namespace bridge::tiles {

inline constexpr int64_t kGroup = 64;
inline constexpr int64_t kScaleBytes = kPanel * sizeof(float);

// Calls `body` with a positive number as a constant, or with `kLargest` if that is smaller.
template <int kLargest, typename Body>
BRIDGE_INLINE inline void with_constant(int64_t number, const Body& body) {
  if constexpr (kLargest > 1) {
    if (number < kLargest) return with_constant<kLargest - 1>(number, body);
  }
  body(Constant<kLargest>());
}

// Loads integers, and extends each to 32 bits. GCC would split a wide conversion into several.
template <int kLanes, typename T>
BRIDGE_INLINE inline typename Simd<kLanes>::Ints extended(const std::byte* from) {
  using Ints = typename Simd<kLanes>::Ints;
  if constexpr (kLanes == 4) {
    typename Vector<T, kLanes>::Type narrow;
    std::memcpy(&narrow, from, sizeof narrow);
    return __builtin_convertvector(narrow, Ints);
  } else {
    Ints x;
    const auto& memory = *reinterpret_cast<const std::byte(*)[kLanes * sizeof(T)]>(from);
    if constexpr (std::is_same_v<T, int8_t>) {
      asm("vpmovsxbd %1, %0" : "=v"(x) : "m"(memory));
    } else {
      static_assert(std::is_same_v<T, uint16_t>);
      asm("vpmovzxwd %1, %0" : "=v"(x) : "m"(memory));
    }
    return x;
  }
}

template <int kBitCount>
struct Format {
  static constexpr int kBits = kBitCount;
  static constexpr bool kIsScaled = kBits <= 8;
  static constexpr int kTermsInByte = kBits == 4 ? 2 : 1;
  static constexpr int64_t kTermBytes = kPanel * kBits / 8;

  // Returns where the group of this term starts in a panel.
  static constexpr int64_t group_offset(int64_t term) {
    return term / kGroup * (kGroup * kTermBytes + kIsScaled * kScaleBytes);
  }

  static constexpr int64_t panel_bytes(int64_t terms) {
    return kIsScaled ? group_offset(round_up(terms, kGroup)) : terms * kTermBytes;
  }
};

struct Float32 : Format<32> {
  static constexpr char kName[] = "float32";

  template <int kLanes>
  BRIDGE_INLINE static auto load(const std::byte* term, int column, int = 0) {
    return Simd<kLanes>::load(reinterpret_cast<const float*>(term) + column);
  }
};

struct BFloat16 : Format<16> {
  static constexpr char kName[] = "bfloat16";

  template <int kLanes>
  BRIDGE_INLINE static auto load(const std::byte* term, int column, int = 0) {
    return (typename Simd<kLanes>::Floats)(extended<kLanes, uint16_t>(term + 2 * column) << 16);
  }
};

struct Float16 : Format<16> {
  static constexpr char kName[] = "float16";

  template <int kLanes>
  BRIDGE_INLINE static auto load(const std::byte* term, int column, int = 0) {
    using Floats = typename Simd<kLanes>::Floats;
    using Ints = typename Simd<kLanes>::Ints;
    const std::byte* const from = term + 2 * column;
    if constexpr (kLanes == 4) {
      // Denormals go through an integer conversion, as the step may be flushing them.
      constexpr int kSmallestNormal = 0x400, kInfinity = 0x7C00, kRebias = (127 - 15) << 23;
      const Ints bits = extended<kLanes, uint16_t>(from), size = bits & 0x7FFF;
      const Ints normal = (size << 13) + kRebias + ((size >= kInfinity) & kRebias);
      const Ints tiny = (Ints)(__builtin_convertvector(size, Floats) * 0x1p-24f);
      return (Floats)((size < kSmallestNormal ? tiny : normal) | (bits ^ size) << 16);
    } else {  // every CPU with AVX2 has F16C
      Floats x;
      const auto& memory = *reinterpret_cast<const std::byte(*)[2 * kLanes]>(from);
      asm("vcvtph2ps %1, %0" : "=v"(x) : "m"(memory));
      return x;
    }
  }
};

struct Int8 : Format<8> {
  static constexpr char kName[] = "int8";

  template <int kLanes>
  BRIDGE_INLINE static auto load(const std::byte* term, int column, int = 0) {
    return __builtin_convertvector(extended<kLanes, int8_t>(term + column),
                                   typename Simd<kLanes>::Floats);
  }
};

// A byte has an even term in its lower half, and the next term in its upper half.
struct Int4 : Format<4> {
  static constexpr char kName[] = "int4";

  template <int kLanes>
  BRIDGE_INLINE static auto load(const std::byte* terms, int column, int half) {
    const auto both = extended<kLanes, int8_t>(terms + column);
    return __builtin_convertvector(half ? both >> 4 : both << 28 >> 28,
                                   typename Simd<kLanes>::Floats);
  }
};

}  // namespace bridge::tiles

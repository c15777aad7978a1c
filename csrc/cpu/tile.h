// A block of results held in vector registers, for the kernels that take any size as it comes.
// Everything here is inlined into `Work::run`, which is compiled once for each instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <dnnl.hpp>
#include <type_traits>

#pragma GCC diagnostic ignored "-Wpsabi"  // no vector is ever passed between real functions
#define BRIDGE_INLINE __attribute__((always_inline))
#define BRIDGE_UNROLL _Pragma("GCC unroll 16")

namespace bridge::tiles {

// The right operand of a product lies in panels of this many columns: [panel][term][column].
inline constexpr int64_t kPanel = 16;
inline constexpr int kRows = 6;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <int kLanes>
struct Simd {
  typedef float Floats __attribute__((vector_size(kLanes * 4)));
  typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));

  // With `kRows`, as many as the registers hold.
  static constexpr int kVectors = kLanes == 16 ? 4 : 2;

  BRIDGE_INLINE static Floats load(const float* from, int64_t count = kLanes) {
    Floats x{};
    copy(&x, from, count);
    return x;
  }

  BRIDGE_INLINE static void store(float* to, Floats x, int64_t count = kLanes) {
    copy(to, &x, count);
  }

  // NaN stays NaN, here and below.
  BRIDGE_INLINE static Floats clip(const Floats& x, float low, float high) {
    const Floats raised = x < low ? Floats{} + low : x;
    return raised > high ? Floats{} + high : raised;
  }

  // 2^n * e^r with |r| <= ln(2) / 2, where the Taylor series is exact to a rounding error.
  BRIDGE_INLINE static Floats exp(const Floats& x) {
    constexpr float kRounder = 0x1.8p23f + 127;  // leaves n, with its bias, in the lowest bits
    const Floats bounded = clip(x, -88, 89), biased = bounded * 1.44269504f + kRounder;
    const Floats n = biased - kRounder, r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    Floats series = r * (1.f / 5040) + 1.f / 720;
    for (const float factor : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
      series = series * r + factor;
    }
    return series * (Floats)((Ints)biased << 23);
  }

 private:
  BRIDGE_INLINE static void copy(void* to, const void* from, int64_t count) {
    if (count >= kLanes) {
      std::memcpy(to, from, kLanes * 4);
    } else if (count == kLanes / 2) {
      std::memcpy(to, from, kLanes * 2);
    } else {
      std::memcpy(to, from, count * 4);
    }
  }
};

template <int kLanes, int kHeight, int kWidth>
struct Tile : Simd<kLanes> {
  using Floats = typename Simd<kLanes>::Floats;
  using Simd<kLanes>::load;

  // Adds `rows[i][k] * panels[k][first + j]` for `terms` values of k.
  BRIDGE_INLINE void add_products(const float* const* rows, const float* panels, int64_t panel_size,
                                  int64_t first, int64_t terms) {
    const float* columns[kWidth];
    BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) columns[j] = at(panels, panel_size, first, j);
    for (int64_t k = 0; k < terms; ++k) {
      Floats right[kWidth];
      BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) right[j] = load(columns[j] + k * kPanel);
      BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) {
        BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) sums[i][j] += rows[i][k] * right[j];
      }
    }
  }

  // Adds `rows[i][first + j] * panels[0][first + j]`.
  BRIDGE_INLINE void add_scaled(const float* const* rows, const float* panels, int64_t panel_size,
                                int64_t first) {
    BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) {
      const Floats factors = load(at(panels, panel_size, first, j));
      BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) {
        sums[i][j] += load(rows[i] + first + j * kLanes) * factors;
      }
    }
  }

  // Calls `visit(sum, row, column)`.
  template <typename Visit>
  BRIDGE_INLINE void each(const Visit& visit) {
    BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) {
      BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) visit(sums[i][j], i, j * kLanes);
    }
  }

  BRIDGE_INLINE Tile() {
    each([](Floats& sum, int, int) BRIDGE_INLINE { sum = Floats{}; });
  }

 private:
  BRIDGE_INLINE static const float* at(const float* panels, int64_t size, size_t first, int j) {
    const size_t column = first + j * kLanes;
    return panels + column / kPanel * size + column % kPanel;
  }

  Floats sums[kHeight][kWidth];
};

// Calls `body(width)` with the fewest vectors that cover `columns`, or the most that fit.
template <int kLanes, int kWidth = Simd<kLanes>::kVectors, typename Body>
BRIDGE_INLINE inline void with_width(int64_t columns, const Body& body) {
  if constexpr (kWidth > 1) {
    if (columns <= (kWidth - 1) * kLanes) return with_width<kLanes, kWidth - 1>(columns, body);
  }
  body(std::integral_constant<int, kWidth>());
}

// Floats in a vector register. It follows oneDNN, and so obeys ONEDNN_MAX_CPU_ISA.
inline int native_lanes() {
  const auto has = [](dnnl::cpu_isa isa) {
    const auto bits = static_cast<unsigned>(isa);
    return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
  };
  static const int lanes = has(dnnl::cpu_isa::avx512_core) ? 16 : has(dnnl::cpu_isa::avx2) ? 8 : 4;
  return lanes;
}

template <typename Work>
__attribute__((target("avx512f,avx512vl,avx512dq,fma"))) void run_avx512(const Work& work) {
  work.template run<16>();
}

template <typename Work>
__attribute__((target("avx2,fma"))) void run_avx2(const Work& work) {
  work.template run<8>();
}

// Calls `work.run<native_lanes()>()`.
template <typename Work>
void run_vectorised(const Work& work) {
  if (native_lanes() == 16) return run_avx512(work);
  if (native_lanes() == 8) return run_avx2(work);
  work.template run<4>();
}

}  // namespace bridge::tiles

#include "cpu/integer_product.h"

#include "cpu/tile.h"

namespace bridge::tiles {
namespace {

// VNNI for 8 lanes needs binutils 2.36, which is newer than what GCC 10 comes with.
constexpr int kFewestVnniLanes = __GNUC__ >= 11 ? 8 : 16;

// Provides the arithmetic on vectors of groups. As in simd.h, the instructions are assembly.
template <int kLanes, Terms kTerms, bool kVnni>
struct Groups {
  using Ints = typename Simd<kLanes>::Ints;
  using Floats = typename Simd<kLanes>::Floats;
  using Bits = typename Vector<uint32_t, kLanes>::Type;

  BRIDGE_INLINE static Ints broadcast(const std::byte* group) {
    Ints all;
    const auto& memory = *reinterpret_cast<const std::byte(*)[kGroupBytes]>(group);
    if constexpr (kLanes == 4) {
      asm("movd %1, %0; pshufd $0, %0, %0" : "=x"(all) : "m"(memory));
    } else {
      asm("vbroadcastss %1, %0" : "=v"(all) : "m"(memory));
    }
    return all;
  }

  BRIDGE_INLINE static void add_dots(Ints& sums, const Ints& left, const Ints& right) {
    if constexpr (kTerms == Terms::kFloats) {
      sums = (Ints)((Floats)sums + (Floats)left * (Floats)right);
    } else if constexpr (kTerms == Terms::kWords) {
      add_words(sums, left, right);
    } else if constexpr (kVnni && kLanes == 16) {
      asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
    } else if constexpr (kVnni) {
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(left), "x"(right));
    } else {  // the even bytes and then the odd ones, as words
      add_words(sums, left & kEvenBytes, high_bytes((Ints)((Bits)right << 8)));
      add_words(sums, left >> 8 & kEvenBytes, high_bytes(right));
    }
  }

 private:
  static constexpr int32_t kEvenBytes = 0x00ff00ff;

  BRIDGE_INLINE static void add_words(Ints& sums, const Ints& left, const Ints& right) {
    Ints dots = left;
    if constexpr (kLanes == 4) {
      asm("pmaddwd %2, %1; paddd %1, %0" : "+x"(sums), "+x"(dots) : "x"(right));
    } else if constexpr (!kVnni) {
      asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
          : "+v"(sums), "=&v"(dots)
          : "v"(left), "v"(right));
    } else if constexpr (kLanes == 16) {
      asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
    } else {
      asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(left), "x"(right));
    }
  }

  // Returns each word's high byte, with its sign.
  BRIDGE_INLINE static Ints high_bytes(Ints words) {
    if constexpr (kLanes == 4) {
      asm("psraw $8, %0" : "+x"(words));
    } else {
      asm("vpsraw $8, %1, %0" : "=v"(words) : "v"(words));
    }
    return words;
  }
};

// Computes one register tile. This is the micro-kernel.
template <typename G, int kHeight, int kWidth>
BRIDGE_INLINE inline void multiply_tile(const GroupedProduct& p, int64_t row, int64_t column,
                                        Lookahead& ahead) {
  constexpr int kLanes = sizeof(typename G::Ints) / kGroupBytes;
  const int64_t panel_bytes = p.pieces.size() * p.groups * kPanel * kGroupBytes;
  const std::byte* right = p.right + column / kPanel * panel_bytes + column % kPanel * kGroupBytes;
  typename G::Ints sums[kHeight][kWidth] = {};
  for (const int64_t piece : p.pieces) {
    const std::byte* left[kHeight];
    BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) left[i] = p.left + p.rows[row + i] + piece;
    int64_t at = 0;
    do {
      ahead.step();
      typename G::Ints weights[kWidth];
      BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) {
        const int64_t offset = kLanes == kPanel ? j * panel_bytes : j * kLanes * kGroupBytes;
        std::memcpy(&weights[j], right + offset, sizeof weights[j]);
      }
      BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) {
        const auto inputs = G::broadcast(left[i] + at);
        BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) G::add_dots(sums[i][j], inputs, weights[j]);
      }
      right += kPanel * kGroupBytes;
    } while ((at += kGroupBytes) < p.groups * kGroupBytes);
  }
  int32_t* const to = p.sums + row * kColumns + column;
  BRIDGE_UNROLL for (int i = 0; i < kHeight; ++i) {
    BRIDGE_UNROLL for (int j = 0; j < kWidth; ++j) {
      const auto sum = sums[i][j];
      std::memcpy(to + i * kColumns + j * kLanes, &sum, sizeof sum);
    }
  }
}

template <int kHeight = kRows, typename Body>
BRIDGE_INLINE inline void with_height(int64_t rows, const Body& body) {
  if constexpr (kHeight > 1) {
    if (rows < kHeight) return with_height<kHeight - 1>(rows, body);
  }
  body(Constant<kHeight>());
}

template <Terms kTerms, bool kVnni>
void multiply_as(const GroupedProduct& p) {
  vectorised([&](auto lanes) BRIDGE_INLINE {
    using G = Groups<lanes, kTerms, kVnni && lanes >= kFewestVnniLanes>;
    constexpr int64_t kStrip = kVectors<lanes> * lanes;
    const int64_t groups = p.pieces.size() * p.groups, tiles = ceil_div(p.row_count, kRows);
    const int64_t tallest = ceil_div(p.row_count, tiles);
    const int64_t tall_rows = (p.row_count - (tallest - 1) * tiles) * tallest;
    for (int64_t column = 0; column < p.columns; column += kStrip) {
      // Weights lie in the order of their use, so the next strip's follow this one's.
      const auto* next = p.right + (column + kStrip) * groups * kGroupBytes;
      Lookahead ahead(reinterpret_cast<const float*>(next), kStrip * groups, tiles * groups);
      with_width<lanes>(p.columns - column, [&](auto width) BRIDGE_INLINE {
        for (int64_t row = 0; row < p.row_count;) {
          with_height(tallest - (row >= tall_rows), [&](auto height) BRIDGE_INLINE {
            multiply_tile<G, height, width>(p, row, column, ahead);
            row += height;
          });
        }
      });
    }
  });
}

}  // namespace

bool has_vnni() {
  using dnnl::cpu_isa;
  static const bool has =
      native_lanes() >= kFewestVnniLanes &&
      onednn::has(native_lanes() == 16 ? cpu_isa::avx512_core_vnni : cpu_isa::avx2_vnni);
  return has;
}

void multiply(Terms terms, const GroupedProduct& p) {
  switch (terms) {
    case Terms::kBytes:
      return has_vnni() ? multiply_as<Terms::kBytes, true>(p)
                        : multiply_as<Terms::kBytes, false>(p);
    case Terms::kWords:
      return has_vnni() ? multiply_as<Terms::kWords, true>(p)
                        : multiply_as<Terms::kWords, false>(p);
    case Terms::kFloats:
      return multiply_as<Terms::kFloats, false>(p);
  }
}

}  // namespace bridge::tiles

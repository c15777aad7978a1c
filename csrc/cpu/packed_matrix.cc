#include "cpu/packed_matrix.h"

#include <atomic>
#include <cfloat>

#include "core/weight_only.h"
#include "cpu/copies.h"
#include "cpu/huge_pages.h"
#include "cpu/parallel.h"

namespace bridge::tiles {
namespace {

using Packed = std::shared_ptr<const PackedMatrix>;

constexpr int64_t kCacheLine = 64;
constexpr int64_t kPanelsInTask = 16;  // so that a task reads long runs of a row-major matrix

// A block is one group of terms in one panel. The last ones are smaller.
struct Block {
  Range terms, columns;
};

// Makes a matrix by calling `write(block, where)` for each block, in parallel.
template <typename F, typename Write>
Packed from_blocks(int64_t terms, int64_t columns, const Write& write) {
  const auto packed = std::make_shared<PackedMatrix>(F(), terms, columns);
  const Split parts = Split::at_most(kPanelsInTask, packed->panels, 1);
  parallel_for(parts.parts, terms * columns, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const Range panels = parts[part];
      for (int64_t term = 0; term < terms; term += kGroup) {
        for (int64_t panel = panels.first; panel < panels.first + panels.count; ++panel) {
          const int64_t column = panel * kPanel;
          write(Block{{term, std::min(kGroup, terms - term)},
                      {column, std::min(kPanel, columns - column)}},
                packed->panel(panel) + F::group_offset(term));
        }
      }
    }
  });
  return packed;
}

// Copies a block of the matrix as [term][column], and pads its columns with zeros.
template <typename F>
void copy_block(const Layout& matrix, const Block& block, std::byte* to) {
  constexpr int64_t kSize = F::kBits / 8;
  const int64_t down = matrix.strides[0] * kSize, across = matrix.strides[1] * kSize;
  const std::byte* from = static_cast<const std::byte*>(matrix.constant) +
                          block.terms.first * down + block.columns.first * across;
  for (int64_t k = 0; k < block.terms.count; ++k, from += down, to += F::kTermBytes) {
    if (across == kSize && block.columns.count == kPanel) {
      std::memcpy(to, from, F::kTermBytes);
      continue;
    }
    std::memset(to, 0, F::kTermBytes);
    for (int64_t j = 0; j < block.columns.count; ++j) {
      std::memcpy(to + j * kSize, from + j * across, kSize);
    }
  }
}

// Rounds a copied block to the nearest of 255 even steps for each column. Returns false if an
// element is not finite.
template <typename F, int kLanes>
BRIDGE_INLINE inline bool quantise_block(const std::byte* from, int64_t terms, std::byte* to) {
  using S = Simd<kLanes>;
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;
  constexpr float kRounder = 0x1.8p23f;  // leaves the nearest integer in the lowest bits
  constexpr int kInfinity = 0x7F800000;
  for (int column = 0; column < kPanel; column += kLanes) {
    const auto term = [&](int64_t k) BRIDGE_INLINE {
      return F::template load<kLanes>(from + k * F::kTermBytes, column);
    };
    Ints largest{};  // as bits, by which NaN is the largest of all
    for (int64_t k = 0; k < terms; ++k) {
      const Ints size = (Ints)S::abs(term(k));
      largest = size > largest ? size : largest;
    }
    if (S::any(largest >= kInfinity)) return false;
    const Floats scale = (Floats)largest / 127, inverse = scale >= FLT_MIN ? 1 / scale : Floats{};
    S::store(reinterpret_cast<float*>(to) + column, scale);
    for (int64_t k = 0; k < terms; ++k) {
      const auto codes = __builtin_convertvector((Ints)(term(k) * inverse + kRounder),
                                                 typename Vector<int8_t, kLanes>::Type);
      std::memcpy(to + kScaleBytes + k * Int8::kTermBytes + column, &codes, sizeof codes);
    }
  }
  return true;
}

template <typename F>
Packed pack(const Layout& matrix, bool quantises) {
  const int64_t terms = matrix.shape[0], columns = matrix.shape[1];
  if (quantises) {
    std::atomic<bool> is_finite = true;
    const Packed packed = from_blocks<Int8>(terms, columns, [&](const Block& block, std::byte* to) {
      alignas(kCacheLine) std::byte copy[kGroup * F::kTermBytes];
      copy_block<F>(matrix, block, copy);
      vectorised([&](auto lanes) BRIDGE_INLINE {
        if (!quantise_block<F, lanes>(copy, block.terms.count, to)) is_finite = false;
      });
    });
    if (is_finite) return packed;
  }
  return from_blocks<F>(
      terms, columns, [&](const Block& block, std::byte* to) { copy_block<F>(matrix, block, to); });
}

// Reorders what `weight_quantize` wrote. Its groups are multiples of ours, and its columns fill
// whole panels.
template <typename F>
Packed repack(const WeightOnlyLayout& layout, const Layout& codes, const Layout& scales) {
  const auto* const bytes = static_cast<const uint8_t*>(codes.constant);
  Dims down(layout.terms), across(layout.columns);
  for (int64_t k = 0; k < layout.terms; ++k) down[k] = layout.term_offset(k);
  for (int64_t j = 0; j < layout.columns; ++j) across[j] = layout.column_offset(j);
  return from_blocks<F>(layout.terms, layout.columns, [&](const Block& block, std::byte* to) {
    const auto [first, terms] = block.terms;
    const int64_t corner = layout.group_of(first) * layout.columns + block.columns.first;
    std::memcpy(to, static_cast<const float*>(scales.constant) + corner, kScaleBytes);
    to += kScaleBytes;
    for (int64_t k = first; k < first + terms; k += F::kTermsInByte) {
      for (int64_t j = block.columns.first; j < block.columns.first + kPanel; ++j) {
        const auto code = [&](int64_t term) { return layout.code(bytes, down[term] + across[j]); };
        *to++ = static_cast<std::byte>(F::kBits == 8 ? code(k) : (code(k) & 15) + 16 * code(k + 1));
      }
    }
  });
}

std::string_view bytes_of(const Layout& x) {
  return extent(x.constant, size_of(x.dtype), x.shape, x.strides);
}

}  // namespace

Packed PackedMatrix::of(const KernelSpec& spec) {
  const Layout weight = spec.operand("weight");
  if (const auto scales = spec.optional_operand("scales")) {
    const int64_t bits = spec.setting<int64_t>("bits");
    const WeightOnlyLayout layout{weight.shape[1], weight.shape[0] * 8 / bits, bits,
                                  spec.setting<int64_t>("group_size"),
                                  spec.setting<int64_t>("is_interleaved") != 0};
    const auto recipe = std::tuple(weight.shape, bits, layout.group_size, layout.is_interleaved);
    return shared_copy<PackedMatrix>({bytes_of(weight), bytes_of(*scales)}, recipe, [&] {
      return (bits == 8 ? repack<Int8> : repack<Int4>)(layout, weight, *scales);
    });
  }
  const bool quantises = spec.setting_or<int64_t>("quantise", 0);
  const auto recipe = std::tuple(weight.dtype, weight.shape, weight.strides, quantises);
  return shared_copy<PackedMatrix>({bytes_of(weight)}, recipe, [&] {
    if (weight.dtype == DType::kFloat32) return pack<Float32>(weight, quantises);
    if (weight.dtype == DType::kBFloat16) return pack<BFloat16>(weight, quantises);
    if (weight.dtype == DType::kFloat16) return pack<Float16>(weight, quantises);
    throw std::logic_error("a weight of this type cannot be packed");
  });
}

PackedMatrix::PackedMatrix(AnyFormat format, int64_t terms, int64_t columns)
    : format(format),
      terms(terms),
      columns(columns),
      panels(ceil_div(columns, kPanel)),
      panel_bytes(
          round_up(std::visit([&](auto f) { return f.panel_bytes(terms); }, format), kCacheLine)),
      data_(allocate_in_huge_pages(panels * panel_bytes)) {}

}  // namespace bridge::tiles

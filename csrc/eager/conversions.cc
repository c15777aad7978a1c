#include "eager/conversions.h"

#include <cstring>

namespace bridge::eager {
namespace conversions {
namespace {

constexpr int kLanes = 4;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

// These describe float16: the bits that it lacks, and some of its numbers as bit patterns.
constexpr int kDroppedBits = 13, kRebias = (127 - 15) << 23;
constexpr int kSign = 0x8000, kSmallestNormal = 0x400, kInfinity = 0x7C00, kNan = 0x7E00;

Ints rounded_off(Ints bits, int count) {
  return (bits + ((1 << (count - 1)) - 1) + (bits >> count & 1)) >> count;
}

Ints to_bfloat16(Floats x) { return x != x ? Ints{} + 0x7FC0 : rounded_off((Ints)x, 16); }

Floats from_bfloat16(Ints bits) { return (Floats)(bits << 16); }

Ints to_float16(Floats x) {
  const Ints size = (Ints)x & INT32_MAX, normal = rounded_off(size - kRebias, kDroppedBits);
  const Ints denormal = (Ints)((Floats)size + 0.5f),
             large = normal < kInfinity ? normal : kInfinity;
  return (x != x ? kNan : (Floats)size < 0x1p-14f ? denormal : large) | ((Ints)x >> 16 & kSign);
}

Floats from_float16(Ints bits) {
  const Ints size = bits & (kSign - 1);
  const Ints normal = (size << kDroppedBits) + kRebias + ((size >= kInfinity) & kRebias);
  const Ints denormal = (Ints)(__builtin_convertvector(size, Floats) * 0x1p-24f);
  return (Floats)((size < kSmallestNormal ? denormal : normal) | (bits & kSign) << 16);
}

// Applies `convert` to a vector of type `Vector` at a time. The last may be partial.
template <typename Vector, typename From, typename To, typename Convert>
void in_vectors(const From* from, To* to, int64_t count, const Convert& convert) {
  const auto step = [&](int64_t first, int64_t lanes) {
    Vector x{};
    std::memcpy(&x, from + first, lanes * sizeof(From));
    const auto y = convert(x);
    std::memcpy(to + first, &y, lanes * sizeof(To));
  };
  const int64_t whole = count / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) step(i, kLanes);
  for (int64_t i = whole; i < count; ++i) step(i, 1);
}

template <auto convert>
void widen_by(const uint16_t* from, float* to, int64_t count) {
  in_vectors<Halves>(from, to, count,
                     [](Halves x) { return convert(__builtin_convertvector(x, Ints)); });
}

template <auto convert>
void narrow_by(const float* from, uint16_t* to, int64_t count) {
  in_vectors<Floats>(from, to, count,
                     [](Floats x) { return __builtin_convertvector(convert(x), Halves); });
}

}  // namespace
}  // namespace conversions

void widen(phi::DataType half, const uint16_t* from, float* to, int64_t count) {
  using namespace conversions;
  const bool is_bfloat16 = half == phi::DataType::BFLOAT16;
  (is_bfloat16 ? widen_by<from_bfloat16> : widen_by<from_float16>)(from, to, count);
}

void narrow(phi::DataType half, const float* from, uint16_t* to, int64_t count) {
  using namespace conversions;
  const bool is_bfloat16 = half == phi::DataType::BFLOAT16;
  (is_bfloat16 ? narrow_by<to_bfloat16> : narrow_by<to_float16>)(from, to, count);
}

}  // namespace bridge::eager

// Packs the constant matrix of a product into panels, once for all plans and sizes.
#pragma once

#include <memory>
#include <variant>

#include "core/kernel.h"
#include "cpu/formats.h"

namespace bridge::tiles {

using AnyFormat = std::variant<Float32, BFloat16, Float16, Int8, Int4>;

class PackedMatrix {
 public:
  // Returns the packed copy of a step's "weight". It keeps the weight's own format, unless the step
  // asks to "quantise" it and all its elements are finite. With "scales", the weight is what
  // Paddle's `weight_quantize` wrote.
  static std::shared_ptr<const PackedMatrix> of(const KernelSpec& spec);

  // Allocates the panels, and leaves them unwritten.
  PackedMatrix(AnyFormat format, int64_t terms, int64_t columns);

  const std::byte* panel(int64_t index) const { return data_.get() + index * panel_bytes; }
  std::byte* panel(int64_t index) { return data_.get() + index * panel_bytes; }

  const AnyFormat format;
  const int64_t terms, columns, panels, panel_bytes;

 private:
  const std::shared_ptr<std::byte> data_;
};

}  // namespace bridge::tiles

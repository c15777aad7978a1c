// Shares the packed copies of constant weights among all plans, sizes and threads. A copy is found
// by the address of its sources, and lives while any kernel holds it.
#pragma once

#include <any>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "core/runnable.h"

namespace bridge {

using Sources = std::vector<std::string_view>;

// Returns the bytes from a strided tensor's first element to its last.
std::string_view extent(const void* data, size_t element_size, const Dims& shape,
                        const Dims& strides);

// Implements `shared_copy` for any type. `is_same` compares another recipe with `recipe`.
std::shared_ptr<const void> find_or_make_copy(
    const Sources& sources, std::any recipe, const std::function<bool(const std::any&)>& is_same,
    const std::function<std::shared_ptr<const void>()>& make);

// Returns what `make` makes of the sources, which must outlive it and never change. The recipe
// holds all else that the copy depends on.
template <typename Copy, typename Recipe, typename Make>
std::shared_ptr<const Copy> shared_copy(const Sources& sources, const Recipe& recipe,
                                        const Make& make) {
  const auto is_same = [&](const std::any& other) {
    const auto* const alike = std::any_cast<Recipe>(&other);
    return alike && *alike == recipe;
  };
  return std::static_pointer_cast<const Copy>(
      find_or_make_copy(sources, recipe, is_same, std::cref(make)));
}

}  // namespace bridge

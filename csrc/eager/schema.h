// Looks up the names of a kernel's parameters, which Paddle keeps with the op that calls it.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace bridge::eager {

// Holds the names of the kernel, of its operands and attributes, and of its results.
using Schema = std::tuple<std::string, std::vector<std::string>, std::vector<std::string>>;

std::optional<Schema> schema_of(const std::string& op);

}  // namespace bridge::eager

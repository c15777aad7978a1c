// Allocates long-lived memory side by side in huge pages, even where each piece is smaller than
// one.
#pragma once

#include <cstddef>
#include <memory>

namespace bridge {

// Returns memory that starts at a cache line. Its pages are freed with its last owner.
std::shared_ptr<std::byte> allocate_in_huge_pages(size_t bytes);

}  // namespace bridge

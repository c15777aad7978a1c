// Compiles CUDA source with NVRTC, which needs neither a GPU nor a driver.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace bridge::gpu {

// Returns a cubin. On failure, throws with the compiler's log.
std::string compile(const std::string& source, const std::vector<std::string>& options);

std::pair<int, int> nvrtc_version();

}  // namespace bridge::gpu

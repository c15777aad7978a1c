// Intercepts the few functions that autograd and the eager API call by symbol, and not through
// the kernel table.
#pragma once

#include <string>
#include <vector>

#include "eager/kernel.h"

namespace bridge::eager {

// Redirects the calls, and appends the synthetic kernels that represent them. Returns the first
// symbol that could not be redirected, or an empty string.
std::string redirect_direct_calls(std::vector<Kernel*>& kernels);

// Marks, for its lifetime, that this thread is in Paddle's code for `x[index]`.
class Indexing {
 public:
  Indexing() { ++depth; }
  ~Indexing() { --depth; }

  static inline thread_local int depth = 0;
};

}  // namespace bridge::eager

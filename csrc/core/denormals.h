// Sets how the calling thread treats denormals. Arithmetic on them is up to a hundred times slower
// on some CPUs, and bridge/lowering/denormals.py decides which steps can do without them.
#pragma once

#include <pmmintrin.h>

#include <map>
#include <string>

namespace bridge {

// Intel's OpenMP hands the caller's floating-point mode to the team at each parallel region.
class Flushing {
 public:
  static unsigned mode(const std::string& what) {
    static const std::map<std::string, unsigned> kModes = {
        {"nothing", 0},
        {"results", _MM_FLUSH_ZERO_ON},
        {"everything", _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON}};
    return kModes.at(what);
  }

  // Adds `mode` to the caller's own, which stays in force: Paddle's Predictor flushes everything.
  explicit Flushing(unsigned mode) { _mm_setcsr(previous_ | mode); }
  ~Flushing() { _mm_setcsr(previous_); }

 private:
  const unsigned previous_ = _mm_getcsr();
};

}  // namespace bridge

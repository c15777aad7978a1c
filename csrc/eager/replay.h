// Runs a trace with Paddle's own kernels.
#pragma once

#include <optional>

#include "eager/trace.h"
#include "paddle/common/errors.h"

namespace bridge::eager {

struct Failure {
  common::ErrorCode code;
  std::string message;
};

// Is given each call before and after it runs, when its buffers hold its operands and its results.
using Observer = std::function<void(const Call& call, bool has_run)>;

// Stops at an error as a script would: no older memory is written after it. A result that depends
// on the failed call holds zeros.
std::optional<Failure> replay(Trace& trace, const Observer& observe = {});

// Sets Paddle's generator back for a while, for a call that has drawn its numbers already.
class RewoundGenerator {
 public:
  explicit RewoundGenerator(const std::shared_ptr<const std::mt19937_64>& earlier);
  ~RewoundGenerator();

 private:
  std::shared_ptr<std::mt19937_64> engine_;
  std::unique_ptr<std::mt19937_64> present_;
};

phi::DeviceContext* cpu_context();

}  // namespace bridge::eager

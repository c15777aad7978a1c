// Replays a trace: runs it with Paddle's own kernels.
#pragma once

#include <optional>

#include "eager/trace.h"
#include "paddle/common/errors.h"

namespace bridge::eager {

struct Failure {
  common::ErrorCode code;
  std::string message;
};

// Is called before and after each call, when its buffers hold its operands and then its results.
using Observer = std::function<void(const Call& call, bool has_run)>;

// Runs the trace, and stops at an error as a script would: no older memory is written after it. A
// result that depends on the failed call holds zeros. `failure` is that of an earlier trace, if the
// script has gone on without seeing it.
std::optional<Failure> replay(Trace& trace, const Observer& observe = {},
                              std::optional<Failure> failure = {});

// Rewinds Paddle's generator for its lifetime, for a call that has drawn its numbers already.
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

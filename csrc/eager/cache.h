// The compiled traces, and the counts that decide which others are worth compiling.
#pragma once

#include <memory>
#include <optional>

#include "core/runnable.h"
#include "eager/signature.h"

namespace bridge::eager {

// Code for those traces of one structure whose numbers fit its pattern.
class Variant {
 public:
  struct Pattern {
    // For each number, the position of the first that it equals, or -1 if it is as in `constants`.
    std::vector<int32_t> sources;
    std::vector<int64_t> constants;
    // The code's inputs are buffers, then these sizes as one vector, then each of these scalars.
    std::vector<int32_t> sizes;
    std::vector<std::pair<int32_t, bool>> scalars;  // each with whether it is real
  };

  // The inputs of one run, and the memory that they point to.
  struct Inputs {
    std::vector<Tensor> tensors;
    std::vector<Holder> buffers;
    std::vector<int64_t> parameters;
  };

  Variant(int64_t id, Pattern pattern, std::shared_ptr<Runnable> code)
      : id(id), pattern_(std::move(pattern)), code_(std::move(code)) {}

  bool fits(const std::vector<int64_t>& numbers) const;
  Inputs inputs(const Trace& trace, const std::vector<int64_t>& numbers) const;

  // Returns false if the code was not made for these sizes. Throws if a check fails on the data.
  // Nothing has been written in either case.
  bool try_run(Trace& trace, const std::vector<int64_t>& numbers) const;

  const int64_t id;
  mutable std::atomic<int64_t> runs = 0;

 private:
  const Pattern pattern_;
  const std::shared_ptr<Runnable> code_;
};

using Variants = std::vector<std::shared_ptr<const Variant>>;

// A trace that has recurred, without its memory.
struct Request {
  Trace trace;
  Signature signature;
  std::vector<std::vector<int64_t>> samples;  // the numbers of its sightings that nothing fitted
  std::string line;
};

struct Miss {
  Reason reason;
  std::optional<Request> request;
};

Variants variants_for(const Signature& signature);

// Counts a trace that no variant could run.
Miss count_miss(const Trace& trace, const Signature& signature);

// Without a variant, traces of the structure are replayed for good.
void answer(const Signature& signature, std::shared_ptr<const Variant> variant);

// These take and give the hash of a structure that has been answered.
uint64_t least_recently_used();
void forget(uint64_t structure);

}  // namespace bridge::eager

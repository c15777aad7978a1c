#include "eager/chunks.h"

#include "eager/settings.h"

namespace bridge::eager {
namespace {

constexpr int64_t kFewRows = 8;
constexpr int64_t kWeightsInChunk = 8 << 20;  // which one thread reads in about two milliseconds
constexpr size_t kFewestCallsInChunk = 16;
// One thread multiplies by about this many weights in the time that Python takes for a call.
constexpr int64_t kWeightsPerCall = 40'000;

// Returns the right operand of a layer's product, or null for any other call.
const phi::DenseTensor* weight_of(const Kernel& kernel, const Arguments& arguments) {
  const bool is_product = kernel.applies_weight && kernel.name != "embedding";
  return is_product && arguments.inputs[1]->dims().size() == 2 ? arguments.inputs[1] : nullptr;
}

}  // namespace

bool Chunker::cut_before(const Trace& trace, const Kernel& kernel,
                         const Arguments& arguments) const {
  const int64_t others = settings.background_threads, calls = trace.calls.size();
  if (!others || !has_few_rows_ || !weights_ || trace.calls.size() < kFewestCallsInChunk)
    return false;
  if (is_in_attention_) return false;
  const phi::DenseTensor* const tensor = weight_of(kernel, arguments);
  Memory* const weight = tensor ? Memory::of(*tensor) : nullptr;
  if (!weight || (weights_ < kWeightsInChunk && !weight->starts_chunk)) return false;
  // Python keeps one thread from the engine, which must cost less time than the overlap saves.
  const bool pays = weights_ <= kWeightsPerCall * calls * others * (others + 1);
  if (!pays || !trace.is_inference()) return false;
  weight->starts_chunk = true;
  return true;
}

void Chunker::count(const Kernel& kernel, const Arguments& arguments) {
  if (kernel.makes_image) has_few_rows_ = false;
  if (kernel.name == "softmax") is_in_attention_ = true;
  if (const phi::DenseTensor* const weight = weight_of(kernel, arguments)) {
    const phi::DenseTensor& x = *arguments.inputs[0];
    weights_ += weight->numel();
    is_in_attention_ = false;
    // A short prompt does not count, or it would need other code than a long one.
    const int rank = x.dims().size();
    const bool is_one_position = rank < 3 || x.dims()[rank - 2] == 1;
    has_few_rows_ &= is_one_position && x.numel() <= kFewRows * x.dims()[rank - 1];
  }
}

}  // namespace bridge::eager

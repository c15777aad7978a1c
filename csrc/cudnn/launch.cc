#include "cudnn/launch.h"

#include <sstream>

#include "core/placement.h"

namespace bridge::gpu {

Launch::Launch(const KernelSpec& spec)
    : blocks_(spec.dims("blocks")),
      function_(context_.functions.at(spec.setting<std::string>("source"))),
      threads_(spec.dim("threads")),
      parameters_(spec.dims("parameters")) {
  for (const int64_t blocks : blocks_) {
    if (blocks > INT32_MAX) throw std::length_error("a tensor is too large for one grid");
  }
  std::istringstream names(spec.setting<std::string>("operands"));
  for (std::string name; names >> name;) {
    const std::optional<Layout> operand = spec.optional_operand(name);
    slots_.push_back(operand ? std::optional(operand->slot) : std::nullopt);
  }
  for (const int64_t bytes : spec.dims("scratch_bytes")) {
    offsets_.push_back(offsets_.back() + aligned(bytes));
  }
  pointers_.resize(slots_.size() + offsets_.size() - 1);
  parameters_.push_back(0);  // the round
  arguments_.push_back(&context_.verdict);
  for (void*& pointer : pointers_) arguments_.push_back(&pointer);
  for (int64_t& parameter : parameters_) arguments_.push_back(&parameter);
}

void Launch::launch(void* const* operands, std::byte* scratch) {
  bind(operands, scratch);
  for (size_t round = 0; round < blocks_.size(); ++round) start(round, blocks_[round]);
}

void Launch::bind(void* const* operands, std::byte* scratch) {
  auto pointer = pointers_.begin();
  for (const std::optional<size_t>& slot : slots_) *pointer++ = slot ? operands[*slot] : nullptr;
  for (size_t part = 0; pointer != pointers_.end(); ++part) *pointer++ = part_of(scratch, part);
}

void Launch::start(int64_t round, int64_t blocks) {
  if (blocks <= 0) return;
  parameters_.back() = round;
  check(cudaLaunchKernel(function_, dim3(blocks), dim3(threads_), arguments_.data(), 0, stream()),
        "launching a generated kernel");
}

namespace {

const Registered<Launch> loop("loop"), argsort("argsort"), scatter_rows("scatter_rows"), ctc("ctc"),
    append("append"), roi_align("roi_align"), roi_align_grad("roi_align_grad"), nms("nms"),
    multiclass_nms("multiclass_nms"), proposals("proposals"), absorbed_grad("absorbed_grad"),
    largest_product("largest_product");

}  // namespace
}  // namespace bridge::gpu

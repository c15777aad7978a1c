// Runs code that NVRTC compiled. Its arguments are the operands, any scratch, then the parameters.
#include <limits>

#include "cudnn/context.h"

namespace bridge::gpu {
namespace {

class Launch : public GpuKernel {
 public:
  explicit Launch(const KernelSpec& spec)
      : function_(context_.functions.at(spec.setting<std::string>("source"))),
        blocks_(spec.dim("blocks")),
        threads_(spec.dim("threads")),
        scratch_(spec.dims("scratch_bytes")),
        operands_(spec.dim("operands")),
        pointers_(operands_ + scratch_.size()),
        parameters_(spec.dims("parameters")) {
    if (blocks_ > std::numeric_limits<int32_t>::max()) {
      throw std::length_error("a tensor is too large for one grid");
    }
    for (void*& pointer : pointers_) arguments_.push_back(&pointer);
    for (int64_t& parameter : parameters_) arguments_.push_back(&parameter);
  }

  size_t scratch_bytes() const override { return scratch_.empty() ? 0 : scratch_[0]; }

 private:
  void launch(void* const* operands, std::byte* scratch) override {
    if (blocks_ <= 0) return;
    std::copy_n(operands, operands_, pointers_.begin());
    if (!scratch_.empty()) pointers_.back() = scratch;
    check(
        cudaLaunchKernel(function_, dim3(blocks_), dim3(threads_), arguments_.data(), 0, stream()),
        "launching a generated kernel");
  }

  const cudaKernel_t function_;
  const int64_t blocks_, threads_;
  const Dims scratch_;
  const size_t operands_;
  std::vector<void*> pointers_;
  Dims parameters_;
  std::vector<void*> arguments_;
};

const Registered<Launch> loop("loop"), argsort("argsort"), scatter_rows("scatter_rows");

}  // namespace
}  // namespace bridge::gpu

// Runs code that NVRTC compiled, once or in several rounds. Its arguments are the run's verdict,
// the operands, the parts of its scratch memory, the parameters, and then the number of the round.
#pragma once

#include "cudnn/context.h"

namespace bridge::gpu {

class Launch : public GpuKernel {
 public:
  explicit Launch(const KernelSpec& spec);

  size_t scratch_bytes() const override { return offsets_.back(); }

 protected:
  // Launches each round that has any blocks.
  void launch(void* const* operands, std::byte* scratch) override;

  // Sets the pointers for the rounds that follow. An operand that the step lacks is null.
  void bind(void* const* operands, std::byte* scratch);
  void start(int64_t round, int64_t blocks);
  std::byte* part_of(std::byte* scratch, size_t part) const { return scratch + offsets_[part]; }

  const Dims blocks_;  // of each round

 private:
  const cudaKernel_t function_;
  const int64_t threads_;
  std::vector<std::optional<size_t>> slots_;
  std::vector<size_t> offsets_{0};  // of the parts of scratch memory, and of its end
  std::vector<void*> pointers_;
  Dims parameters_;
  std::vector<void*> arguments_;
};

}  // namespace bridge::gpu

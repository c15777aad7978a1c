// Runs a generated loop nest.
#include "core/kernel.h"
#include "cpu/parallel.h"

namespace bridge {
namespace {

class Loop : public Kernel {
 public:
  explicit Loop(const KernelSpec& spec)
      : code_(reinterpret_cast<Code>(spec.setting<int64_t>("address"))),
        parameters_(spec.dims("parameters")),
        tasks_(spec.dim("tasks")),
        work_(spec.dim("work")) {}

  void run(void* const* operands, std::byte*) override {
    parallel_for(tasks_, work_, [&](int64_t begin, int64_t end) {
      code_(operands, parameters_.data(), begin, end);
    });
  }

 private:
  using Code = void (*)(void* const* buffers, const int64_t* parameters, int64_t begin,
                        int64_t end);

  const Code code_;
  const Dims parameters_;
  const int64_t tasks_;
  const int64_t work_;
};

const Registered<Loop> loop("loop");

}  // namespace
}  // namespace bridge

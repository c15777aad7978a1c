// Fails a run whose data is invalid, by writing its verdict. The steps before a check cannot go out
// of bounds, and overwrite no input except in a loop's iteration.
#include "cudnn/launch.h"

namespace bridge::gpu {
namespace {

struct Check : Launch {
  using Launch::Launch;

  void launch(void* const* operands, std::byte* scratch) override {
    bind(operands, scratch);
    start(context_.step + 1, 1);  // the verdict names it by its round
  }
};

const Registered<Check> registered("check");

}  // namespace
}  // namespace bridge::gpu

// Clears gradients without keeping their memory. Paddle fills a cleared gradient with zeros, and
// the next backward pass replaces it unread. The engine makes all its gradients at once, so keeping
// the old ones would double their memory.
#include "eager/memory.h"
#include "paddle/ops.h"

namespace bridge {
namespace {

bool can_be_recycled(const phi::DenseTensor& gradient) {
  if (gradient.Holder().use_count() != 1) return false;
  const eager::Memory* const memory = eager::Memory::of(gradient);
  if (!memory) return OutputPool::would_recycle(*gradient.Holder());
  const eager::Holder bytes = memory->is_exposed() ? nullptr : memory->contents().bytes;
  return bytes && OutputPool::would_recycle(*bytes);
}

}  // namespace

void clear_gradient(const paddle::Tensor& gradient, const pybind11::function& clear) {
  auto* const tensor = gradient.is_dense_tensor() ? &dense(gradient) : nullptr;
  eager::Memory* const memory = tensor ? eager::Memory::of(*tensor) : nullptr;
  if (memory) memory->failure.reset();
  if (!tensor || !can_be_recycled(*tensor)) {
    clear();
    return;
  }
  eager::Holder pages = untouched_zeros(tensor->Holder()->size());
  const phi::DenseTensor zeros(memory ? std::make_shared<eager::Memory>(pages) : pages,
                               tensor->meta());
  tensor->Resize({1});  // Paddle must still note the clearing, but has nothing more to fill
  const std::shared_ptr<void> on_any_exit(nullptr, [&](void*) { tensor->ShareDataWith(zeros); });
  clear();
}

}  // namespace bridge

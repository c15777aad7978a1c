// Paddle fills a cleared gradient with zeros, and the next backward pass replaces it unread. As the
// engine makes all its gradients at once, the old ones would double their memory.
#include "paddle/ops.h"

namespace bridge {

void clear_gradient(const paddle::Tensor& gradient, const pybind11::function& clear) {
  auto* const tensor = gradient.is_dense_tensor() ? &dense(gradient) : nullptr;
  if (!tensor || !OutputPool::is_only_user(tensor->Holder())) {
    clear();
    return;
  }
  const phi::DenseTensor zeros(untouched_zeros(tensor->Holder()->size()), tensor->meta());
  tensor->Resize({1});  // Paddle must still note the clearing, but has nothing more to fill
  const std::shared_ptr<void> on_any_exit(nullptr, [&](void*) { tensor->ShareDataWith(zeros); });
  clear();
}

}  // namespace bridge

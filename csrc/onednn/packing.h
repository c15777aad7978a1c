// Constant weights in the layout that a primitive likes best, shared among all sizes and threads.
#pragma once

#include <dnnl.hpp>
#include <functional>
#include <memory>

namespace bridge::onednn {

// The copy lives while anything holds it, and `weights` must live as long.
// `fill` writes it, if it is more than the same numbers in another order.
std::shared_ptr<const dnnl::memory> packed(const dnnl::memory& weights,
                                           const dnnl::memory::desc& layout,
                                           const std::function<void(void*)>& fill = {});

}  // namespace bridge::onednn

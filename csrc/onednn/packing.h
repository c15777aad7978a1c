// Constant weights in the layout that a primitive likes best, shared among all sizes and threads.
#pragma once

#include <dnnl.hpp>
#include <memory>

namespace bridge::onednn {

// The copy lives while anything holds it, and `weights` must live as long.
std::shared_ptr<const dnnl::memory> packed(const dnnl::memory& weights,
                                           const dnnl::memory::desc& layout);

}  // namespace bridge::onednn

// Packs constant weights into a primitive's preferred layout, once for all sizes and threads.
#pragma once

#include <dnnl.hpp>
#include <functional>
#include <memory>

namespace bridge::onednn {

// Returns the packed copy, which lives while anything holds it. `weights` must live as long. If
// packing is more than a reorder, `fill` writes the copy.
std::shared_ptr<const dnnl::memory> packed(const dnnl::memory& weights,
                                           const dnnl::memory::desc& layout,
                                           const std::function<void(void*)>& fill = {});

}  // namespace bridge::onednn

#include "onednn/packing.h"

#include <utility>

#include "cpu/copies.h"

namespace bridge::onednn {

std::shared_ptr<const dnnl::memory> packed(const dnnl::memory& weights,
                                           const dnnl::memory::desc& layout,
                                           const std::function<void(void*)>& fill) {
  const dnnl::memory::desc from = weights.get_desc();
  const std::string_view source =
      extent(weights.get_data_handle(), dnnl::memory::data_type_size(from.get_data_type()),
             from.get_dims(), from.get_strides());
  return shared_copy<dnnl::memory>({source}, std::pair(from, layout), [&] {
    dnnl::memory original = weights, copy(layout, weights.get_engine());
    if (fill) {
      fill(copy.get_data_handle());
    } else {
      dnnl::reorder(original, copy).execute(dnnl::stream(weights.get_engine()), original, copy);
    }
    return std::make_shared<const dnnl::memory>(copy);
  });
}

}  // namespace bridge::onednn

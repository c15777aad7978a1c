#include "eager/images.h"

#include <algorithm>

namespace bridge::eager {

void mark_images(const Trace& trace, const Call& call) {
  const auto is_image = [](const View& view) {
    return view.buffer >= 0 && view.dims.size() == 4 && view.dtype == phi::DataType::FLOAT32 &&
           view.is_dense_from_start() && view.dims[1] > 1 && view.dims[2] * view.dims[3] > 1;
  };
  const auto results = call.views.begin() + call.input_count;
  if (results == call.views.end() || !std::any_of(results, call.views.end(), is_image)) return;
  const auto is_channels_last = [](const phi::Attribute& attribute) {
    const auto* const text = paddle::get_if<std::string>(&attribute);
    return text && *text == "NHWC";
  };
  const bool makes_image = call.kernel->makes_image;
  const bool follows_image = std::any_of(call.views.begin(), results, [&](const View& view) {
    return is_image(view) && trace.buffers[view.buffer].memory->image == view.dims;
  });
  if (makes_image ? std::any_of(call.attributes.begin(), call.attributes.end(), is_channels_last)
                  : !follows_image) {
    return;
  }
  for (auto view = results; view != (makes_image ? results + 1 : call.views.end()); ++view) {
    if (!is_image(*view)) continue;
    const Buffer& buffer = trace.buffers[view->buffer];
    const bool is_whole = view->reach() * sizeof(float) == buffer.memory->size();
    if (buffer.is_new && is_whole && !buffer.memory->readers) buffer.memory->image = view->dims;
  }
}

}  // namespace bridge::eager

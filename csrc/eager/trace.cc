#include "eager/trace.h"

#include <algorithm>
#include <cstring>

#include "eager/appends.h"
#include "eager/settings.h"

namespace bridge::eager {

View::View(int buffer, const phi::DenseTensor& tensor)
    : buffer(buffer), dtype(tensor.dtype()), dims(tensor.dims()) {
  if (buffer < 0) return;
  offset = tensor.meta().offset / phi::SizeOf(dtype);
  strides = tensor.strides();
  int64_t inner = 1;
  for (int axis = dims.size() - 1; axis >= 0; inner *= dims[axis--]) {
    is_contiguous &= dims[axis] == 1 || (axis < strides.size() && strides[axis] == inner);
  }
}

int64_t View::reach() const {
  if (is_contiguous) return offset + common::product(dims);
  int64_t last = offset;
  for (int axis = 0; axis < dims.size(); ++axis) {
    last += std::max<int64_t>(0, (dims[axis] - 1) * strides[axis]);
  }
  return last + 1;
}

phi::DenseTensor View::tensor(Holder holder) const {
  phi::DenseTensorMeta meta(dtype, dims);
  meta.offset = offset * phi::SizeOf(dtype);
  if (!is_contiguous) meta.strides = strides;
  return {holder, meta};
}

Holder Buffer::stored() const {
  if (growth) return copy_with_room(*this).bytes;
  return is_channels_last ? memory->channels_last() : memory->row_major();
}

std::vector<int64_t> Buffer::stored_shape() const {
  if (is_channels_last) return {shape[0], shape[2], shape[3], shape[1]};
  std::vector<int64_t> sizes = common::vectorize(shape);
  if (growth) sizes[growth->axis] = growth->capacity;
  return sizes;
}

bool Trace::is_mostly_dead() const {
  size_t made = 0, live = 0;
  for (const Buffer& buffer : buffers) {
    made += buffer.is_new;
    live += buffer.is_new && buffer.memory.use_count() > 1;
  }
  return live * 4 <= made;
}

bool Trace::is_inference() const {
  const auto is_gradient = [](const Call& call) { return call.kernel->is_gradient; };
  return is_mostly_dead() && std::none_of(calls.begin(), calls.end(), is_gradient);
}

Trace Trace::with_memory_of_its_own() const {
  Trace copy = *this;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Memory& original = *buffers[i].memory;
    const auto& own = copy.buffers[i].memory = std::make_shared<Memory>(original.size());
    own->image = original.image;
    if (!original.contents().bytes) continue;
    std::memcpy(own->row_major()->ptr(), original.row_major()->ptr(), original.size());
  }
  return copy;
}

void Trace::complete() {
  struct Use {
    const View* first = nullptr;
    bool starts_with_write = false;
    int64_t reach = 0;
  };
  std::vector<Use> uses(buffers.size());
  for (Buffer& buffer : buffers) buffer.writes = 0, buffer.growth.reset();
  const auto note = [&](const View& view, bool is_write) {
    if (view.buffer < 0) return;
    Use& use = uses[view.buffer];
    if (!use.first) use = {&view, is_write};
    use.reach = std::max(use.reach, view.reach());
    buffers[view.buffer].writes += is_write;
  };
  for (const Call& call : calls) {
    for (const View& extra : call.extras) note(extra, false);
    for (size_t i = 0; i < call.views.size(); ++i) note(call.views[i], i >= call.input_count);
  }

  for (size_t i = 0; i < buffers.size(); ++i) {
    Buffer& buffer = buffers[i];
    const auto& [first, starts_with_write, reach] = uses[i];
    const bool is_whole = first->is_dense_from_start() && first->reach() == reach;
    const int64_t capacity = buffer.memory->size() / phi::SizeOf(buffer.dtype);
    buffer.is_read = !buffer.is_new && !(is_whole && starts_with_write);
    buffer.is_live = buffer.memory.use_count() > 1;
    buffer.is_channels_last = buffer.memory->image && !buffer.is_updated() &&
                              buffer.dtype == phi::DataType::FLOAT32 &&
                              (buffer.is_read || buffer.is_output());
    buffer.shape = buffer.is_channels_last ? *buffer.memory->image
                   : is_whole              ? first->dims
                                           : common::make_ddim({capacity});
  }
  if (settings.appends_in_place && is_inference()) mark_appends(*this);
}

}  // namespace bridge::eager

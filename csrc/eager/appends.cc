#include "eager/appends.h"

#include <algorithm>
#include <cstring>

#include "paddle/output_pool.h"

namespace bridge::eager {
namespace {

// Rounds a length up by at most a quarter. Consecutive lengths mostly get the same capacity.
int64_t capacity_for(int64_t length) {
  const int64_t step = std::max<int64_t>(1, (int64_t{1} << (63 - __builtin_clzll(length))) / 4);
  return (length + step - 1) / step * step;
}

size_t rows_of(const Buffer& buffer) {
  return common::product(common::slice_ddim(buffer.shape, 0, buffer.growth->axis));
}

// Returns the bytes in a row of this length along the growing axis.
size_t row_bytes(const Buffer& buffer, int64_t length) {
  const int64_t slices = rows_of(buffer) * buffer.shape[buffer.growth->axis];
  return common::product(buffer.shape) / slices * length * phi::SizeOf(buffer.dtype);
}

size_t filled_bytes(const Buffer& buffer) {
  return row_bytes(buffer, buffer.shape[buffer.growth->axis]);
}

bool is_all_of(const View& view, const Buffer& buffer) {
  return view.is_dense_from_start() && view.dims == buffer.shape && !buffer.memory->image;
}

}  // namespace

void mark_appends(Trace& trace) {
  for (const Call& call : trace.calls) {
    if (call.kernel->name != "concat" || call.input_count != 2) continue;
    const View &before = call.views[0], &after = call.views[2];
    if (before.buffer < 0 || after.buffer < 0 || after.dims.size() < 3) continue;
    Buffer &old = trace.buffers[before.buffer], &grown = trace.buffers[after.buffer];
    if (old.writes || old.growth || !is_all_of(before, old)) continue;
    if (grown.writes > 1 || !grown.is_output() || !is_all_of(after, grown)) continue;
    for (int axis = 0; axis < after.dims.size(); ++axis) {
      const int64_t added = after.dims[axis] - before.dims[axis];
      if (added == 0 || (added > 1 && added * 4 > before.dims[axis])) continue;
      old.growth = grown.growth = Growth{axis, capacity_for(after.dims[axis]), before.buffer};
    }
  }
}

Memory::Contents copy_with_room(const Buffer& buffer) {
  static const auto& pool = *new auto(OutputPool::shared());
  const size_t rows = rows_of(buffer), filled = filled_bytes(buffer);
  const size_t pitch = row_bytes(buffer, buffer.growth->capacity);
  Memory::Contents from = buffer.memory->contents();
  const bool has_same_rows =
      from.room && from.room->rows == rows && buffer.memory->size() == rows * filled;
  if (!has_same_rows) from = {buffer.memory->row_major()};
  const Holder to = pool->allocate(rows * pitch);
  for (size_t row = 0; row < rows; ++row) {
    char* const start = static_cast<char*>(to->ptr()) + row * pitch;
    const size_t source = row * (from.room ? from.room->pitch : filled);
    std::memcpy(start, static_cast<char*>(from.bytes->ptr()) + source, filled);
    std::memset(start + filled, 0, pitch - filled);
  }
  return {to, false, std::shared_ptr<Room>(new Room{rows, pitch, filled})};
}

Memory::Contents reserve_room(const Buffer& old, const Buffer& grown) {
  Memory::Contents contents = old.memory->contents();
  size_t filled = filled_bytes(old);
  const auto& room = contents.room;
  if (room && room->rows == rows_of(old) && room->pitch == row_bytes(old, old.growth->capacity) &&
      old.memory->size() == room->rows * filled &&
      room->filled.compare_exchange_strong(filled, filled_bytes(grown))) {
    return contents;
  }
  contents = copy_with_room(old);
  contents.room->filled = filled_bytes(grown);
  return contents;
}

}  // namespace bridge::eager

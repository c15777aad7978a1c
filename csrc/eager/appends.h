// Finds the concatenations that extend a cache, as in decoding. Their results are kept with room to
// grow, so that the next one writes only its new rows. The old tensor keeps its shorter part of the
// same bytes, and the barrier gives either a copy of its own.
#pragma once

#include "eager/trace.h"

namespace bridge::eager {

// Sets the `growth` of the buffers concerned, in a trace that is otherwise complete.
void mark_appends(Trace& trace);

// Returns a growing buffer's contents in new memory, with the room that its `growth` asks for.
Memory::Contents copy_with_room(const Buffer& buffer);

// Returns contents that start with those of `old`, and whose room is reserved for `grown`.
Memory::Contents reserve_room(const Buffer& old, const Buffer& grown);

}  // namespace bridge::eager

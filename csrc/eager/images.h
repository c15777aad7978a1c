// Chooses the tensors that may stay channels-last between two traces.
#pragma once

#include "eager/trace.h"

namespace bridge::eager {

// Marks the results of a convolution, and those that follow from a marked operand. That depends on
// the calls alone, so a trace's structure does not change when another is compiled.
void mark_images(const Trace& trace, const Call& call);

}  // namespace bridge::eager

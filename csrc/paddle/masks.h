// Draws the dropout masks that Paddle's CPU kernels would, and leaves its generator as they would.
#pragma once

#include "core/runnable.h"

namespace bridge {

void draw_mask(const Draw& draw, uint8_t* kept, int64_t count);

}  // namespace bridge

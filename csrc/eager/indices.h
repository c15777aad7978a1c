// Checks labels and indices when a call is recorded, so that a bad one raises at the user's line.
#pragma once

#include "eager/kernel.h"

namespace bridge::eager {

// Gives the kernel its `check_indices`, if it can fail on its data. A call that fails the check
// runs at once, and Paddle's own kernel decides whether it is an error.
void attach_index_check(Kernel& kernel);

}  // namespace bridge::eager

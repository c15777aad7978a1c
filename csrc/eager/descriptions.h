// Gives traces to Python as plain data, which bridge/frontend/eager/trace.py reads.
#pragma once

#include <pybind11/pybind11.h>

#include "eager/host.h"

namespace bridge::eager {

// Returns the buffers and the calls.
pybind11::tuple describe(const Trace& trace, const Signature& signature);

// Replays a copy of the trace. Returns the inputs that the engine would get, the results that it
// should give, and with `each_call` the operands and results of every call.
pybind11::tuple replay_for_check(const Comparison& comparison, bool each_call);

}  // namespace bridge::eager

// What the recorder asks of Python. Each of these takes the GIL, so no lock may be held, and none
// is called from the barrier.
#pragma once

#include "eager/cache.h"

namespace bridge::eager {

// A trace that was replayed so that the engine can be compared with it.
struct Comparison {
  std::shared_ptr<const Variant> variant;
  Signature signature;
  Trace trace;  // as it was before it ran, with memory of its own
};

namespace host {

bool is_python_thread();
bool holds_gil();

// Returns "file:line" for the innermost frame that is not Paddle's. It runs no Python code, so the
// barrier may call it on a thread that holds the GIL already.
std::string users_line();

// Sets what Python knows of the kernel.
void classify(const Kernel& kernel);

void compile(Request request);
void compare(Comparison comparison);

// Tells that a kernel that cannot be recorded has split a trace in strict mode.
void object_to(const Kernel& kernel);

}  // namespace host
}  // namespace bridge::eager

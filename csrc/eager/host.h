// Declares what the recorder asks of Python. Each callback takes the GIL, so no lock may be held,
// and none is called from the barrier.
#pragma once

#include "eager/cache.h"

namespace bridge::eager {

// Holds a trace that was replayed, so that the engine's results can be compared with Paddle's.
struct Comparison {
  std::shared_ptr<const Variant> variant;
  Signature signature;
  Trace trace;  // as it was before it ran, with memory of its own
};

namespace host {

bool is_python_thread();
bool holds_gil();

// Says whether a file is the script's or a model library's. It needs no GIL.
bool is_users(std::string_view file);

// Returns "file:line" for the innermost frame that is not Paddle's. It runs no Python code, so the
// barrier may call it on a thread that holds the GIL already.
std::string users_line();

// Fills in the fields of the kernel that Python derives from its translator.
void classify(const Kernel& kernel);

void compile(Request request);
void compare(Comparison comparison);
void offer(Offer offer);

// Reports that a loop which reads no result has come round, which the ledger may take for a step.
void note_iteration();

// Reports that, in strict mode, a kernel that cannot be recorded has split a trace.
void object_to(const Kernel& kernel);

}  // namespace host
}  // namespace bridge::eager

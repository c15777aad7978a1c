// Lets other Python threads run while the engine does.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

namespace bridge {

// Releases the GIL for its lifetime, if this thread holds it. `Predictor.run` does, which would
// make its clones take turns. Other callers do not.
class WithoutGil {
 public:
  ~WithoutGil() {
    try {
      if (state_) PyEval_RestoreThread(state_);
    } catch (...) {  // Python is exiting, and unwinding a daemon thread through Paddle would abort
      while (true) pause();
    }
  }

 private:
  PyThreadState* const state_ = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
};

}  // namespace bridge

// Cuts a decoding step into chunks, each of which runs in the background while Python records the
// next. With so few rows, the Python takes about as long as the arithmetic.
#pragma once

#include "eager/trace.h"

namespace bridge::eager {

class Chunker {
 public:
  // Decides whether the trace ends as a chunk before this call. If so, it marks the call's weight,
  // which then always starts a chunk, so that the chunks recur wherever a step began.
  bool cut_before(const Trace& trace, const Kernel& kernel, const Arguments& arguments) const;

  void count(const Kernel& kernel, const Arguments& arguments);

 private:
  int64_t weights_ = 0;  // the elements that the trace's products read
  bool has_few_rows_ = true;
  // Until attention's output is projected, Python still holds its weights and repeated heads, which
  // a cut would have to store.
  bool is_in_attention_ = false;
};

}  // namespace bridge::eager

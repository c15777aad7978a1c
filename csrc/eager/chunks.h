// Cuts a decoding step into chunks, each of which runs in the background while Python records the
// next. With so few rows, the Python takes about as long as the arithmetic.
#pragma once

#include "eager/trace.h"

namespace bridge::eager {

class Chunker {
 public:
  // Says whether the trace should end as a chunk before this call. A weight that has started a
  // chunk always does, so that the chunks recur wherever a step began.
  bool ends_before(const Trace& trace, const Kernel& kernel, const Arguments& arguments) const;

  void count(const Kernel& kernel, const Arguments& arguments);

 private:
  int64_t weights_ = 0;  // the elements that the trace's products read
  bool has_few_rows_ = true;
};

}  // namespace bridge::eager

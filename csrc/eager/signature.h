// Computes the keys that identify traces and calls, apart from what compiled code can parameterise.
#pragma once

#include "eager/trace.h"

namespace bridge::eager {

// Splits a trace into its structure and its numbers. Traces of one structure can share compiled
// code, which takes the numbers that differ as parameters. Sizes of 0 and 1 and signs are
// structure, because they change what ops mean.
struct Signature {
  std::vector<int64_t> structure;
  std::vector<int64_t> numbers;  // a real number is here as the bits of a double
  uint64_t hash = 0;             // of the structure

  // This holds where each item's numbers start, in this order: every buffer's shape and any
  // capacity, and then for each call its views, extras and attributes. A view has its sizes, its
  // offset, and its strides unless it is contiguous.
  std::vector<uint32_t> starts;

  Signature(const Trace& trace, int64_t settings);

  int64_t settings() const { return structure.front(); }
};

// A call's kind hashes everything about it that decides whether its kernel accepts it.
struct Kind {
  uint64_t of_tensors;  // their types and ranks, and which of their sizes are equal
  uint64_t whole;       // with the attributes that cannot vary
};

Kind kind_of(const Kernel& kernel, const Arguments& arguments, int64_t settings);

}  // namespace bridge::eager

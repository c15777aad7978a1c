// Puts tensor memory behind the barrier. Every read or write of a tensor's bytes starts with the
// virtual `Allocation::ptr()`, so that is where any pending trace that uses them is run.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "paddle/phi/core/dense_tensor.h"

namespace bridge::eager {

using Holder = std::shared_ptr<phi::Allocation>;
using Threads = uint64_t;  // has a bit for each recording thread

Holder& holder_of(const phi::DenseTensor& tensor);
phi::DenseTensorMeta& meta_of(const phi::DenseTensor& tensor);

inline bool has_bytes(const phi::DenseTensor* tensor) {
  return tensor && tensor->Holder() && tensor->Holder()->size() > 0;
}

// Returns memory from Paddle's own allocator.
Holder allocate(size_t bytes);

class Memory final : public phi::Allocation {
 public:
  struct Contents {
    Holder bytes;  // or null, if nothing has been computed
    bool channels_last = false;
  };

  explicit Memory(size_t size) : Allocation(this, size, phi::CPUPlace()) {}
  explicit Memory(Holder bytes);

  // Returns null if the tensor's memory is of another kind.
  static Memory* of(const phi::DenseTensor& tensor);

  // Works like `of`, but first puts Paddle's own memory behind the barrier if nobody else holds it.
  static Memory* adopt(const phi::DenseTensor& tensor);

  void* ptr() const noexcept override;

  // These accessors bypass the barrier.
  Holder row_major() const;
  Holder channels_last() const;  // may be a copy
  Contents contents() const;
  void set_contents(Contents contents) const;

  bool is_idle() const { return !(readers | writers); }

  // Says whether someone has its address, and so can reach it without the barrier.
  bool is_exposed() const;

  std::atomic<Threads> readers = 0, writers = 0;  // the threads whose traces use it
  std::atomic<int> loans = 0;
  bool is_computed = false;        // it began as the result of a recorded call
  std::optional<phi::DDim> image;  // its shape, if the engine prefers to keep it channels-last
  std::shared_ptr<const std::string> failure;  // why it holds zeros instead of its result

 private:
  mutable Contents contents_;
  mutable std::atomic<void*> address_ = nullptr;  // of the contents, while they are row-major
};

// Promises, for its lifetime, that this thread writes no memory that a trace reads.
class OnlyReading {
 public:
  OnlyReading();
  ~OnlyReading();

 private:
  const bool before_;
};

// Returns a loan: a tensor on the same bytes, for code that bypasses the barrier, such as NumPy.
// The bytes count as exposed until the loan's holder dies.
phi::DenseTensor lend(const phi::DenseTensor& tensor);

// Notes that the address of the tensor's bytes has been given away permanently.
void expose(const phi::DenseTensor& tensor);

}  // namespace bridge::eager

#include "eager/memory.h"

#include <algorithm>
#include <utility>

#include "core/lock.h"
#include "eager/recorder.h"
#include "paddle/output_pool.h"
#include "paddle/phi/common/memory_utils.h"

namespace bridge::eager {
namespace {

constexpr uint64_t kExposed = ~uint64_t{0};  // an allocation's id is otherwise only for debugging

thread_local bool only_reading = false;

// Says whether Paddle or the engine allocated the memory. NumPy's, DLPack's and shared memory have
// other types, and their owners bypass the barrier.
bool is_paddles_own(const phi::Allocation& allocation) {
  static const phi::Allocation& sample = **new Holder(allocate(1));
  return (typeid(allocation) == typeid(sample) || OutputPool::made(allocation)) &&
         allocation.place().GetType() == phi::AllocationType::CPU;
}

// Transposes each of a stack of float32 matrices.
Holder transposed(const Holder& from, int64_t count, int64_t rows, int64_t columns) {
  constexpr int64_t kTile = 16;
  const Holder to = allocate(count * rows * columns * sizeof(float));
  const auto* source = static_cast<const float*>(from->ptr());
  auto* target = static_cast<float*>(to->ptr());
  for (; count > 0; --count, source += rows * columns, target += rows * columns) {
    for (int64_t top = 0; top < rows; top += kTile) {
      for (int64_t left = 0; left < columns; left += kTile) {
        for (int64_t j = left; j < std::min(left + kTile, columns); ++j) {
          for (int64_t i = top; i < std::min(top + kTile, rows); ++i) {
            target[j * rows + i] = source[i * columns + j];
          }
        }
      }
    }
  }
  return to;
}

class Loan final : public phi::Allocation {
 public:
  Loan(Holder lent, Memory* memory)
      : Allocation(lent->ptr(), lent->size(), lent->place()),
        lent_(std::move(lent)),
        memory_(memory) {
    if (memory_) ++memory_->loans;
  }

  ~Loan() override {
    if (memory_) --memory_->loans;
  }

 private:
  const Holder lent_;
  Memory* const memory_;
};

}  // namespace

Holder& holder_of(const phi::DenseTensor& tensor) { return const_cast<Holder&>(tensor.Holder()); }

phi::DenseTensorMeta& meta_of(const phi::DenseTensor& tensor) {
  return const_cast<phi::DenseTensorMeta&>(tensor.meta());
}

Holder allocate(size_t bytes) { return phi::memory_utils::AllocShared(phi::CPUPlace(), bytes); }

Memory::Memory(Holder bytes) : Memory(bytes->size()) {
  address_ = bytes->ptr();
  contents_.bytes = std::move(bytes);
}

Memory* Memory::of(const phi::DenseTensor& tensor) {
  phi::Allocation* const holder = tensor.Holder().get();
  return holder && typeid(*holder) == typeid(Memory) ? static_cast<Memory*>(holder) : nullptr;
}

Memory* Memory::adopt(const phi::DenseTensor& tensor) {
  if (Memory* const memory = of(tensor)) return memory;
  const auto lock = lock_shared_state();  // threads may share a weight
  Holder& holder = holder_of(tensor);
  if (holder.use_count() == 1 && is_paddles_own(*holder) && holder->ptr() &&
      holder->id() != kExposed) {
    holder = std::make_shared<Memory>(holder);
  }
  return of(tensor);
}

void* Memory::ptr() const noexcept {
  if (const Threads users = writers | (only_reading ? 0 : readers.load())) flush_at_barrier(users);
  void* const address = address_;
  return address ? address : row_major()->ptr();
}

Holder Memory::row_major() const {
  const auto lock = lock_shared_state();
  if (!contents_.bytes) contents_ = {allocate(size_)};
  if (contents_.channels_last) {
    const phi::DDim& shape = *image;
    contents_ = {transposed(contents_.bytes, shape[0], shape[2] * shape[3], shape[1])};
  }
  address_ = contents_.bytes->ptr();
  return contents_.bytes;
}

// Transposes into a copy if needed, because someone may hold the address of row-major contents.
Holder Memory::channels_last() const {
  const auto [bytes, is_ready] = contents();
  const phi::DDim& shape = *image;
  return is_ready ? bytes : transposed(bytes, shape[0], shape[1], shape[2] * shape[3]);
}

Memory::Contents Memory::contents() const {
  const auto lock = lock_shared_state();
  return contents_;
}

void Memory::set_contents(Contents contents) const {
  const auto lock = lock_shared_state();
  address_ = contents.bytes && !contents.channels_last ? contents.bytes->ptr() : nullptr;
  std::swap(contents_, contents);  // the old ones are freed after the lock
}

bool Memory::is_exposed() const { return loans > 0 || id() == kExposed; }

OnlyReading::OnlyReading() : before_(std::exchange(only_reading, true)) {}
OnlyReading::~OnlyReading() { only_reading = before_; }

phi::DenseTensor lend(const phi::DenseTensor& tensor) {
  Memory* const memory = Memory::adopt(tensor);
  phi::DenseTensor lent = tensor;
  if (memory) holder_of(lent) = std::make_shared<Loan>(tensor.Holder(), memory);
  return lent;
}

void expose(const phi::DenseTensor& tensor) {
  if (tensor.Holder()) tensor.Holder()->set_id(kExposed);
}

}  // namespace bridge::eager

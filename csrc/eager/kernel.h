// Describes Paddle's CPU kernels to the recorder, and holds a call's arguments as Paddle gave them.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "eager/interpose.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_factory.h"

namespace phi {
class DeviceContext;
class SelectedRows;
}  // namespace phi

namespace bridge::eager {

// Says why a call was run by Paddle's own kernel.
enum class Reason {
  kNoTranslator,
  kType,
  kTiny,
  kFirstOfItsKind,
  kNewAttribute,
  kIrregular,
  kDeclined,
  kSharedMemory,
  kSmallWrite,
  kBadIndex,
  kNoMemory,
  kFault,
  kNotRecurring,
  kTooLittleWork,
  kNotCompiled,
  kChecked,
  kCount
};

inline constexpr const char* kReasons[] = {
    "there is no translator for it",
    "an operand's type or layout is not supported",
    "its tensors are tiny or empty",
    "the first call of each kind runs at once",
    "an attribute has a new value, or keeps changing",
    "its result is not what Paddle's own inference says",
    "declined",
    "it writes memory that is shared outside Paddle",
    "it writes a small part of a tensor",
    "an index or a value is out of range",
    "the engine lacks the memory for its trace",
    "the engine or its device failed while running its trace",
    "its trace had not recurred yet",
    "its trace has too little work",
    "its trace could not be compiled",
    "FLAGS_bridge_check gives Paddle's results"};
static_assert(std::size(kReasons) == static_cast<size_t>(Reason::kCount));

inline const char* in_words(Reason reason) { return kReasons[static_cast<size_t>(reason)]; }

// Says how an attribute may differ between two calls that share their compiled code.
enum class Varies { kNever, kAsSize, kAsNumber };

enum class Indices { kValid, kInvalid, kPending };

struct Arguments;
struct Call;
class Recorder;

struct Kernel {
  enum class Slot { kTensor, kOptional, kList, kOptionalList, kBaseList, kSparse, kOther };
  enum class Kind {
    kOpaque,  // it runs at once, and the barrier protects whatever it touches
    kView,    // it needs no bytes, except through a copy that is itself recorded
    kRecordable
  };

  std::string name;
  bool is_strided = false;   // it takes strided operands as they are
  bool is_supplied = false;  // it is the bridge's, and is always called through `boxed`
  std::vector<Slot> inputs, outputs;
  std::vector<phi::AttributeType> attributes;
  void* stock = nullptr;  // the function that eager mode calls
  size_t stack_words = 0;
  phi::KernelFn boxed;  // the same, for a replay

  // Python sets these on the first call, from the kernel's translator.
  std::atomic<bool> is_classified = false;
  Kind kind = Kind::kOpaque;
  std::vector<std::string> attribute_names;
  std::vector<Varies> varies;
  bool applies_weight = false;  // its second operand is a weight
  bool makes_image = false;     // its first result is channels-last in the engine
  bool writes_a_part = false;   // it updates part of a tensor in place, far cheaper than a copy
  bool is_gradient = false;
  bool is_optimizer = false;

  // Checks the data on which the kernel could fail. See `indices.h`.
  Indices (*check_indices)(const Kernel&, const Arguments&) = nullptr;
  // Does what cannot wait for the trace, such as drawing random numbers, and returns a bit for each
  // result that it has handled. This hook and the next two are set by `special.h`.
  uint64_t (*prepare)(Recorder&, Arguments&, Call&) = nullptr;
  // Runs before Paddle's own kernel, and makes the operands that only that kernel needs.
  void (*complete_operands)(const Arguments&) = nullptr;
  // Runs before all else. It may change the arguments, or record other calls and return true.
  bool (*take_over)(Recorder&, const Kernel&, Arguments&) = nullptr;

  mutable std::array<std::atomic<int64_t>, static_cast<size_t>(Reason::kCount)> left_to_paddle{};

  bool has_readable_attributes() const;
  void count(Reason reason) const { ++left_to_paddle[static_cast<size_t>(reason)]; }
};

struct Arguments {
  paddle::small_vector<phi::DenseTensor*, 16> inputs, outputs;  // null where one is absent
  paddle::small_vector<uint32_t, 24> slots;  // how many tensors each input, then output, has
  std::vector<phi::Attribute> attributes;
  const phi::SelectedRows* sparse_input = nullptr;  // its values are among the inputs
  phi::SelectedRows* sparse_output = nullptr;
  bool is_understood = true;  // every argument fits the fields above

  Arguments() = default;
  Arguments(const Kernel& kernel, const Frame& frame);

  // Returns the attribute of this name, which must be a number or a flag.
  double number(const Kernel& kernel, std::string_view name) const;

  // Calls the kernel's boxed form. No argument may be sparse.
  void call(const Kernel& kernel, phi::DeviceContext* device) const;
};

inline bool is_list(Kernel::Slot slot) {
  using Slot = Kernel::Slot;
  return slot == Slot::kList || slot == Slot::kOptionalList || slot == Slot::kBaseList;
}

inline bool is_real(const phi::Scalar& scalar) {
  using Type = phi::DataType;
  const Type type = scalar.dtype();
  return type == Type::FLOAT64 || type == Type::FLOAT32 || type == Type::FLOAT16 ||
         type == Type::BFLOAT16 || type == Type::COMPLEX64 || type == Type::COMPLEX128;
}

// Reads the signature of a kernel. Returns false if its arguments could not be passed on.
bool read_signature(const phi::Kernel& stock, Kernel& kernel);

}  // namespace bridge::eager

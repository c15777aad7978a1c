#include "eager/kernel.h"

#include <algorithm>
#include <cstring>

#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/selected_rows.h"

namespace bridge::eager {
namespace {

using phi::AttributeType;
using phi::DenseTensor;
using Slot = Kernel::Slot;
using Tensors = std::vector<DenseTensor*>;
using ConstTensors = std::vector<const DenseTensor*>;

Slot slot_for(std::type_index type) {
  static const std::pair<std::type_index, Slot> kSlots[] = {
      {typeid(DenseTensor), Slot::kTensor},
      {typeid(DenseTensor*), Slot::kTensor},
      {typeid(paddle::optional<DenseTensor>), Slot::kOptional},
      {typeid(ConstTensors), Slot::kList},
      {typeid(Tensors), Slot::kList},
      {typeid(paddle::optional<ConstTensors>), Slot::kOptionalList},
      {typeid(std::vector<const phi::TensorBase*>), Slot::kBaseList},
      {typeid(phi::SelectedRows), Slot::kSparse},
      {typeid(phi::SelectedRows*), Slot::kSparse}};
  for (const auto& [known, slot] : kSlots) {
    if (known == type) return slot;
  }
  return Slot::kOther;
}

bool is_floating(AttributeType type) {
  return type == AttributeType::FLOAT32 || type == AttributeType::FLOAT64;
}

// Extracts a value from the low bytes of its register. The other bytes are arbitrary.
template <typename T>
T from_word(uint64_t word) {
  T value;
  std::memcpy(&value, &word, sizeof value);
  return value;
}

phi::Attribute read_attribute(AttributeType type, uint64_t word) {
  const auto pointee = [word](auto* as) { return *reinterpret_cast<decltype(as)>(word); };
  switch (type) {
#define BY_VALUE(kind, ...) \
  case AttributeType::kind: \
    return from_word<__VA_ARGS__>(word);
#define BY_REFERENCE(kind, ...) \
  case AttributeType::kind:     \
    return pointee(static_cast<__VA_ARGS__*>(nullptr));
    BY_VALUE(BOOL, bool)
    BY_VALUE(INT32, int)
    BY_VALUE(INT64, int64_t)
    BY_VALUE(FLOAT32, float)
    BY_VALUE(FLOAT64, double)
    BY_VALUE(DATA_TYPE, phi::DataType)
    BY_REFERENCE(STRING, std::string)
    BY_REFERENCE(INT32S, std::vector<int>)
    BY_REFERENCE(INT64S, std::vector<int64_t>)
    BY_REFERENCE(FLOAT32S, std::vector<float>)
    BY_REFERENCE(FLOAT64S, std::vector<double>)
    BY_REFERENCE(SCALAR, phi::Scalar)
    BY_REFERENCE(SCALARS, std::vector<phi::Scalar>)
    BY_REFERENCE(INT_ARRAY, phi::IntArray)
#undef BY_VALUE
#undef BY_REFERENCE
    default:
      return phi::Place();  // which no recordable kernel has
  }
}

template <typename List>
void read_slot(Slot slot, FrameReader& reader, List& tensors, Arguments& arguments) {
  const auto add = [&](const DenseTensor* tensor) {
    tensors.push_back(const_cast<DenseTensor*>(tensor));
  };
  const auto add_all = [&](const ConstTensors& list) {
    std::for_each(list.begin(), list.end(), add);
  };
  const size_t before = tensors.size();
  switch (slot) {
    case Slot::kTensor:
      add(reader.pointer<DenseTensor>());
      break;
    case Slot::kOptional:
      add(reader.pointer<paddle::optional<DenseTensor>>()->get_ptr());
      break;
    case Slot::kList:
      add_all(*reader.pointer<ConstTensors>());
      break;
    case Slot::kOptionalList:
      if (const auto& list = *reader.pointer<paddle::optional<ConstTensors>>()) add_all(*list);
      break;
    case Slot::kBaseList:
      for (const phi::TensorBase* tensor : *reader.pointer<std::vector<const phi::TensorBase*>>()) {
        const auto* const dense = dynamic_cast<const DenseTensor*>(tensor);
        arguments.is_understood &= dense != nullptr;
        add(dense);
      }
      break;
    case Slot::kSparse:
      if (&tensors == &arguments.inputs) {
        arguments.sparse_input = reader.pointer<phi::SelectedRows>();
        add(&arguments.sparse_input->value());
      } else {
        arguments.sparse_output = reader.pointer<phi::SelectedRows>();
      }
      break;
    case Slot::kOther:
      reader.integer();
      arguments.is_understood = false;
  }
  arguments.slots.push_back(tensors.size() - before);
}

}  // namespace

Arguments::Arguments(const Kernel& kernel, const Frame& frame) {
  FrameReader reader(frame);
  reader.integer();  // the device's context
  for (const Slot slot : kernel.inputs) read_slot(slot, reader, inputs, *this);
  const bool needs_attributes = kernel.kind == Kernel::Kind::kRecordable || kernel.is_supplied;
  if (needs_attributes) attributes.reserve(kernel.attributes.size());
  for (const AttributeType type : kernel.attributes) {
    const uint64_t word = is_floating(type) ? reader.real() : reader.integer();
    if (!needs_attributes) continue;
    attributes.push_back(read_attribute(type, word));
    is_understood &= !paddle::get_if<phi::Place>(&attributes.back());
  }
  for (const Slot slot : kernel.outputs) read_slot(slot, reader, outputs, *this);
}

double Arguments::number(const Kernel& kernel, std::string_view name) const {
  const auto& names = kernel.attribute_names;
  const auto as_number = [](const auto& value) -> double {
    using T = std::decay_t<decltype(value)>;
    if constexpr (std::is_arithmetic_v<T>) return value;
    if constexpr (std::is_same_v<T, phi::Scalar>) return value.template to<double>();
    throw std::logic_error("the attribute is not a number");
  };
  const size_t position = std::find(names.begin(), names.end(), name) - names.begin();
  return paddle::visit(as_number, attributes.at(position));
}

void Arguments::call(const Kernel& kernel, phi::DeviceContext* device) const {
  if (!is_understood) {
    PADDLE_THROW(
        common::errors::Unimplemented("%s takes only dense tensors of this type", kernel.name));
  }
  phi::KernelContext context(device);
  const auto* count = slots.begin();
  auto* next = inputs.begin();
  for (const Slot slot : kernel.inputs) {
    const bool is_absent = slot == Slot::kOptionalList && *count == 0;
    is_absent ? context.EmplaceBackInput(nullptr)
              : context.EmplaceBackInputs({next, next + *count});
    next += *count++;
  }
  for (const phi::Attribute& attribute : attributes) context.EmplaceBackAttr(attribute);
  for (next = outputs.begin(); count != slots.end(); next += *count++) {
    context.EmplaceBackOutputs({next, next + *count});
  }
  kernel.boxed(&context);
}

bool Kernel::has_readable_attributes() const {
  return std::none_of(attributes.begin(), attributes.end(), [](AttributeType type) {
    using T = AttributeType;
    return type == T::BOOLS || type == T::STRINGS || type == T::DATA_LAYOUT || type == T::UNDEFINED;
  });
}

bool read_signature(const phi::Kernel& stock, Kernel& kernel) {
  const phi::KernelArgsDef& signature = stock.args_def();
  for (const auto& input : signature.input_defs())
    kernel.inputs.push_back(slot_for(input.type_index));
  for (const auto& output : signature.output_defs()) {
    kernel.outputs.push_back(slot_for(output.type_index));
  }
  size_t integers = 1 + kernel.inputs.size() + kernel.outputs.size(), reals = 0;
  for (const auto& [type] : signature.attribute_defs()) {
    if (type == AttributeType::PLACE) return false;  // it may take two registers
    kernel.attributes.push_back(type);
    ++(is_floating(type) ? reals : integers);
  }
  kernel.stack_words = std::max(integers, Frame::kIntegerRegisters) - Frame::kIntegerRegisters +
                       std::max(reals, Frame::kRealRegisters) - Frame::kRealRegisters;
  kernel.stock = stock.GetVariadicKernelFn<void*>();
  return kernel.stock && kernel.stack_words <= Frame::kMostStackWords;
}

}  // namespace bridge::eager

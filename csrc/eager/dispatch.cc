#include "eager/dispatch.h"

#include "eager/ledger.h"
#include "eager/statistics.h"
#include "eager/weights.h"

namespace bridge::eager {
namespace {

using phi::DataType;
using phi::DenseTensor;

// Vectors this short are shapes, axes and rates, which Paddle itself is likely to read next.
constexpr int64_t kTinyElements = 8;

// A matrix counts only if it is one number and no token. Otherwise a short prompt's tokens and
// masks would need code of their own.
bool is_tiny(const DenseTensor& tensor) {
  const bool is_token = tensor.dtype() == DataType::INT64;
  if (tensor.dims().size() >= 2) return tensor.numel() <= 1 && !is_token;
  return tensor.numel() <= kTinyElements;
}

bool is_supported(const DenseTensor& tensor) {
  switch (tensor.dtype()) {
    case DataType::FLOAT32:
    case DataType::FLOAT64:
    case DataType::BFLOAT16:
    case DataType::FLOAT16:
    case DataType::INT64:
    case DataType::INT32:
    case DataType::INT8:
    case DataType::UINT8:
    case DataType::BOOL:
      return tensor.layout() != phi::DataLayout::ONEDNN && tensor.lod().empty();
    default:
      return false;
  }
}

bool is_supported(const phi::Attribute& attribute) {
  const auto is_complex = [](const phi::Scalar& scalar) {
    return scalar.dtype() == DataType::COMPLEX64 || scalar.dtype() == DataType::COMPLEX128;
  };
  if (const auto* scalar = paddle::get_if<phi::Scalar>(&attribute)) return !is_complex(*scalar);
  const auto* const list = paddle::get_if<std::vector<phi::Scalar>>(&attribute);
  return !list || std::none_of(list->begin(), list->end(), is_complex);
}

bool is_within_its_memory(const DenseTensor& tensor) {
  const View view(0, tensor);
  if (!view.is_contiguous && view.strides.size() != view.dims.size()) return false;
  for (int axis = 0; !view.is_contiguous && axis < view.dims.size(); ++axis) {
    if (view.strides[axis] < 0) return false;
  }
  return view.reach() * phi::SizeOf(view.dtype) <= tensor.Holder()->size();
}

std::optional<Reason> why_unsupported(const Kernel& kernel, const Arguments& arguments) {
  if (kernel.kind != Kernel::Kind::kRecordable) return Reason::kNoTranslator;
  const auto& attributes = arguments.attributes;
  if (!arguments.is_understood || arguments.sparse_output ||
      !std::all_of(attributes.begin(), attributes.end(), [](auto& a) { return is_supported(a); })) {
    return Reason::kType;
  }
  bool is_all_tiny = true, is_small_write = false;
  for (const DenseTensor* input : arguments.inputs) {
    if (!input) continue;
    const int64_t elements = input->numel();
    const bool is_placeholder = kernel.is_gradient && elements == 0 && input->dims().size() == 1;
    if (is_placeholder) continue;  // for something that the forward kernel did not save
    if (elements <= 0) return Reason::kTiny;
    if (!is_supported(*input) || (has_bytes(input) && !is_within_its_memory(*input)))
      return Reason::kType;
    is_all_tiny &= is_tiny(*input);
  }
  for (const DenseTensor* output : arguments.outputs) {
    if (!output) continue;
    is_all_tiny &= is_tiny(*output);
    if (!has_bytes(output)) continue;
    const Memory* const memory = Memory::of(*output);
    if (!memory || memory->is_exposed()) return Reason::kSharedMemory;
    if (!is_supported(*output) || !is_within_its_memory(*output)) return Reason::kType;
    // Paddle's own kernels ignore a result's strides.
    if (kernel.stock && !output->meta().is_contiguous()) return Reason::kType;
    // The engine would rewrite the whole buffer, such as a whole cache for one new row. On a
    // device that is still far cheaper than moving it to the host and back.
    const bool is_part = output->numel() * phi::SizeOf(output->dtype()) * 4 < memory->size();
    is_small_write |=
        (is_part || kernel.writes_a_part) && !memory->writers && !memory->is_on_device();
  }
  if (settings.ignores_costs) return std::nullopt;
  if (is_small_write) return Reason::kSmallWrite;
  if (is_all_tiny && !conflicts(arguments)) return Reason::kTiny;
  return std::nullopt;
}

bool can_be_promised(const Kernel& kernel, const Arguments& arguments, const Verdict& verdict) {
  for (size_t i = 0; i < arguments.outputs.size() && !kernel.prepare; ++i) {
    const DenseTensor* const output = arguments.outputs[i];
    const bool is_written = output && (i >= 64 || !(verdict.unwritten >> i & 1));
    if (is_written && (output->numel() <= 0 || !is_supported(*output))) return false;
  }
  return true;
}

void adopt(const decltype(Arguments::inputs)& tensors) {
  for (const DenseTensor* tensor : tensors) {
    if (has_bytes(tensor)) Memory::adopt(*tensor);
  }
}

// Adopts an operand that Paddle has already shared with its view, as it does for a reshape. Each
// use would otherwise take a snapshot, which a GPU has to upload.
void adopt_shared(const Arguments& arguments) {
  if (arguments.inputs.empty() || arguments.outputs.empty()) return;
  const DenseTensor *const base = arguments.inputs[0], *const view = arguments.outputs[0];
  if (!has_bytes(base) || Memory::of(*base) || !view || view == base) return;
  if (view->Holder() != base->Holder()) return;
  holder_of(*view).reset();
  Memory::adopt(*base);
  holder_of(*view) = base->Holder();
}

template <typename Function>
void run_at_once(Recorder& recorder, const Kernel& kernel, const Arguments& arguments,
                 Reason reason, const Function& stock) {
  if (const Threads threads = conflicts(arguments)) {
    if (settings.is_strict && reason == Reason::kNoTranslator) host::object_to(kernel);
    if (reason == Reason::kFirstOfItsKind) {
      recorder.flush(threads, "a call is the first of its kind", Recorder::kWillNotRecur);
    } else {
      recorder.flush(threads, kernel.name + " runs in Paddle");
    }
    recorder.catch_up();
  }
  kernel.count(reason);
  note_uses(kernel, arguments);
  {
    const std::string line = ledger::is_on ? host::users_line() : std::string();
    const ledger::Span span({ledger::Share::kPaddle, kernel.name, in_words(reason), {}, line});
    const Stopwatch stopwatch(statistics.paddle_nanoseconds);
    const Suspension suspension;
    // Only a kernel that we have translated is known not to write its operands.
    std::optional<OnlyReading> only_reading;
    if (kernel.kind == Kernel::Kind::kRecordable) only_reading.emplace();
    stock();
  }
  note_uses(kernel, arguments);  // again, as another thread may have frozen a result meanwhile
  adopt(arguments.outputs);
}

template <typename Function>
void record_or_run(Recorder& recorder, const Kernel& kernel, Arguments& arguments,
                   const Function& stock) {
  recorder.catch_up();
  adopt(arguments.inputs);
  adopt(arguments.outputs);
  const auto run = [&](Reason reason) { run_at_once(recorder, kernel, arguments, reason, stock); };
  // These two reasons depend on what is pending, so such calls are still vetted.
  const std::optional<Reason> reason = why_unsupported(kernel, arguments);
  if (reason && reason != Reason::kTiny && reason != Reason::kSmallWrite) return run(*reason);

  const Kind kind = kind_of(kernel, arguments, settings.id);
  const std::optional<Verdict> verdict = verdict_on(kind);
  if (!verdict) {
    const Vetting vetting(kernel, arguments);
    run(reason.value_or(has_known_tensors(kind) ? Reason::kNewAttribute : Reason::kFirstOfItsKind));
    return vetting.conclude(kind);
  }
  if (reason) return run(*reason);
  if (verdict->unsupported_reason) return run(*verdict->unsupported_reason);
  if (!can_be_promised(kernel, arguments, *verdict)) return run(Reason::kIrregular);
  const Indices indices =
      kernel.check_indices ? kernel.check_indices(kernel, arguments) : Indices::kValid;
  if (indices == Indices::kInvalid) return run(Reason::kBadIndex);
  if (!recorder.record(kernel, arguments, kind.whole, *verdict, indices == Indices::kPending)) {
    run(Reason::kType);
  }
}

void call_unrecorded(const Kernel& kernel, const Frame& frame) {
  if (!kernel.is_supplied) return frame.forward_to(kernel.stock, kernel.stack_words);
  Arguments(kernel, frame).call(kernel, FrameReader(frame).pointer<phi::DeviceContext>());
}

}  // namespace

void dispatch(const Kernel& kernel, const Frame& frame) {
  Recorder* const recorder = Recorder::current();
  // The gradient of a recorded call may come after the recorder has been switched off.
  if ((recorder || kernel.complete_operands) && !kernel.is_classified) host::classify(kernel);
  const bool is_known = kernel.is_classified;
  if (!is_known || (!recorder && !kernel.complete_operands)) return call_unrecorded(kernel, frame);
  Arguments arguments(kernel, frame);
  const auto stock = [&] {
    if (kernel.complete_operands) kernel.complete_operands(arguments);
    call_unrecorded(kernel, frame);
  };
  if (!recorder) return stock();
  if (kernel.kind == Kernel::Kind::kView) {
    adopt(arguments.inputs);  // before the view shares the memory
    if (settings.is_for_gpu) adopt_shared(arguments);
    return stock();
  }
  if (kernel.take_over && kernel.take_over(*recorder, kernel, arguments)) return;
  record_or_run(*recorder, kernel, arguments, stock);
}

void dispatch_directly(Recorder& recorder, const Kernel& kernel,
                       std::initializer_list<const DenseTensor*> operands, DenseTensor* result,
                       std::vector<phi::Attribute> attributes) {
  if (!kernel.is_classified) host::classify(kernel);
  Arguments arguments;
  for (const DenseTensor* operand : operands)
    arguments.inputs.push_back(const_cast<DenseTensor*>(operand));
  arguments.outputs = {result};
  arguments.attributes = std::move(attributes);
  arguments.slots.assign(operands.size() + 1, 1);
  record_or_run(recorder, kernel, arguments, [&] { arguments.call(kernel, cpu_context()); });
}

}  // namespace bridge::eager
